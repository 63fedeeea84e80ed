#pragma once

#include <nlohmann/json.hpp>

#include <map>
#include <memory>

#include "common/spec/spec.h"
#include "kernels/cpu/backend.h"
#include "tests/support/matrix.h"
#include "tests/support/specs.h"
#include "tests/support/status.h"
#include "worker/engine/model_source.h"
#include "worker/engine/models/architectures.h"
#include "worker/engine/parameters/export.h"
#include "worker/engine/train/trainer.h"

namespace halfstep::testing {

// Sequences that are given outright. Each predicts all but its first token.
class ListedSequences final : public Dataset {
 public:
  explicit ListedSequences(std::vector<std::vector<int32_t>> sequences)
      : sequences_(std::move(sequences)) {}

  int64_t size() const override { return std::ssize(sequences_); }
  std::string fingerprint() const override { return ""; }
  int64_t CountTargets(int64_t sample) const override { return std::ssize(sequences_[sample]) - 1; }
  Status Append(int64_t sample, uint64_t key, HostBatch& batch) const override {
    batch.AppendShifted(sequences_[sample], key);
    return OkStatus();
  }

 private:
  std::vector<std::vector<int32_t>> sequences_;
};

inline StatusOr<ModelSource> OpenModel(const v1::JobSpec& spec) {
  std::vector<std::string> notes;
  StatusOr<ModelSource> source = ModelSource::Open(spec, {}, notes);
  return notes.empty() ? std::move(source) : Invalid("note: {}", notes[0]);
}

inline v1::JobSpec PretrainedSpec(const Path& folder, const std::string& changes = "") {
  v1::JobSpec spec = SpecWith("");
  spec.clear_model();
  spec.mutable_model()->set_pretrained(folder);
  MergeText(changes, spec);
  return Must(ResolveSpec(spec));
}

// All that one worker holds for a job, with freshly initialised weights.
struct Rank {
  explicit Rank(const nlohmann::json& config, const std::string& spec_changes = "",
                std::unique_ptr<Device> chosen = std::make_unique<Device>(cpu::MakeBackend(1)))
      : Rank(ModelSource{.model = Must(BuildModel(config)),
                         .weights = WeightSource(ResolvedSpecWith(spec_changes).seed())},
             ResolvedSpecWith(spec_changes), std::move(chosen)) {}
  // With the spec's model.pretrained.
  explicit Rank(const v1::JobSpec& resolved,
                std::unique_ptr<Device> chosen = std::make_unique<Device>(cpu::MakeBackend(1)))
      : Rank(Must(OpenModel(resolved)), resolved, std::move(chosen)) {}
  Rank(ModelSource source, v1::JobSpec resolved, std::unique_ptr<Device> chosen)
      : owned(std::move(chosen)),
        device(*owned),
        model(std::move(source.model)),
        spec(std::move(resolved)),
        store(Must(ParameterStore::Create(device, *model, spec, std::move(source.weights)))),
        trainer(device, *model, *store, spec) {
    Must(store->Initialize());
  }

  std::map<std::string, Parameter*> Parameters() const {
    std::map<std::string, Parameter*> named;
    for (Parameter* parameter : model->parameters()) named[parameter->name] = parameter;
    return named;
  }

  const Recipe* UseRecipe(const std::string& name) {
    SoloCommunicator alone;
    return Must(trainer.UseRecipe(name, ProcessGroups(alone)));
  }
  Status Export(DType dtype, const Path& folder) {
    return ExportModel(device, *model, store->source(), Trained::kOnDevice,
                       store->frozen().fingerprint(), dtype, {}, folder)
        .status();
  }

  std::unique_ptr<Device> owned;
  Device& device;
  std::unique_ptr<Model> model;
  v1::JobSpec spec;
  std::unique_ptr<ParameterStore> store;
  Trainer trainer;
};

inline std::string WithRecipe(const std::string& recipe) {
  return "precision {recipe: '" + recipe + "'}";
}

// An update that does not clip.
inline worker::v1::Decision Step(int64_t step, double lr) {
  worker::v1::Decision decision;
  decision.set_step(step);
  decision.set_lr(lr);
  decision.set_clip_factor(1);
  return decision;
}

// An attempt on the first `samples` of the stream.
inline worker::v1::TrainTask Attempt(const std::string& recipe, int64_t samples,
                                     int32_t micro_size) {
  worker::v1::TrainTask task;
  task.set_recipe(recipe);
  task.set_loss_scale(FindRecipe(recipe)->scales_loss() ? 1024 : 1);
  task.set_wire_scale(1);
  task.set_samples(static_cast<int32_t>(samples));
  task.set_micro_size(micro_size);
  return task;
}

}  // namespace halfstep::testing
