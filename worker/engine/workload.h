#pragma once

#include <memory>

#include "common/storage/folder.h"
#include "worker/data/corpus.h"
#include "worker/engine/generate/answers.h"
#include "worker/engine/model_source.h"
#include "worker/engine/train/trainer.h"

namespace halfstep {

// A job's model, data and optimizer state on one device. For the device's thread.
struct Workload {
  struct Options {
    Sandbox sandbox;
    Path checkpoint;  // If it is set, the first weights are its.
    int32_t model_rules = kModelRules;
    std::shared_ptr<LoadProgress> progress = std::make_shared<LoadProgress>();
  };

  // Checks the model and the data, with no device. `spec` is resolved. Without data.train, the
  // tokens are random.
  static StatusOr<Workload> Open(const v1::JobSpec& spec, const Options& options);
  // For one part of the state. The masters are left to fill.
  Status Allocate(Device& device, const v1::JobSpec& spec, const ParallelRank& role = {});
  // How many samples of `spec` make a pass on a device that `tokens_per_pass` keep busy.
  int64_t SamplesPerPass(const v1::JobSpec& spec, int64_t tokens_per_pass) const;
  // Fills in the sequence length and the micro-batch, if `spec` leaves them open, for such devices.
  void FitSpec(int64_t workers, int64_t tokens_per_pass, v1::JobSpec& spec) const;

  int32_t sequence_length = 0;
  int64_t sample_tokens = 0;  // The tokens in an average sample, or 0 for the sequence length.
  std::vector<std::string> notes;
  bool data_rules_matter = false;  // As in Formed.
  std::unique_ptr<Model> model;
  WeightSource weights;
  std::shared_ptr<const text::Codec> codec;  // Null if the job needs none.
  SmallFiles files;
  std::unique_ptr<Dataset> train;
  std::unique_ptr<Dataset> valid;    // Optional.
  SharedExamples valid_examples;     // What that is made of.
  std::optional<BeamOptions> beams;  // For a model that translates.
  std::optional<Prompts> prompts;
  std::unique_ptr<ParameterStore> store;
  std::unique_ptr<Trainer> trainer;
};

// Refuses the settings of translation for a model that does not translate.
Status CheckSettingsFit(const v1::JobSpec& spec, const Model& model);

}  // namespace halfstep
