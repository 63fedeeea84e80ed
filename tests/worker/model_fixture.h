// The models that tests/fixtures/make_models.py made, with what `transformers` computed.
#pragma once

#include <cmath>

#include "tests/support/files.h"
#include "tests/worker/rank.h"
#include "worker/engine/generate/search.h"

namespace halfstep::testing {

inline const std::vector<std::string> kFixtureModels = {
    "gpt_neox", "gpt_neox_serial", "llama",  "mistral", "qwen2", "qwen3", "qwen3_biased", "bart",
    "bert",     "albert",          "electra"};

inline std::vector<double> ValuesOf(const StoredTensors& tensors, const std::string& name) {
  std::vector<float> values(TensorInfo{.shape = Must(tensors.ShapeOf(name))}.bytes() / 4);
  Must(tensors.Read(name, 0, values));
  return {values.begin(), values.end()};
}

// Its batch, as a dataset.
class ModelFixture final : public Dataset {
 public:
  explicit ModelFixture(const std::string& name)
      : folder_(Fixtures() / "models" / name),
        expected_(Must(StoredTensors::Open(std::array{folder_ / "expected.safetensors"}))) {}

  const Path& folder() const { return folder_; }
  bool Has(const std::string& name) const { return expected_.Has(name); }
  std::vector<double> Expected(const std::string& name) const { return ValuesOf(expected_, name); }
  v1::JobSpec Spec(const std::string& changes) const {
    return PretrainedSpec(folder_, "label_smoothing: 0.1 " + changes);
  }

  // Without its padding; empty if there is no such tensor.
  Ids Row(const std::string& name, int64_t row) const {
    if (!Has(name)) return {};
    const std::vector<double> all = Expected(name);
    const int64_t width = std::ssize(all) / size();
    Ids ids(all.begin() + row * width, all.begin() + (row + 1) * width);
    std::erase(ids, -1);
    return ids;
  }

  int64_t size() const override { return 4; }
  std::string fingerprint() const override { return ""; }
  int64_t CountTargets(int64_t sample) const override {
    return std::ranges::count_if(Row("targets", sample), [](int32_t id) { return id >= 0; });
  }
  Status Append(int64_t sample, uint64_t key, HostBatch& batch) const override {
    const Ids targets = Row("targets", sample);
    for (size_t i = 0; i < targets.size(); ++i) {
      if (targets[i] < 0) continue;
      batch.scored.push_back(static_cast<int32_t>(batch.tokens.ids.size() + i));
      batch.targets.push_back(targets[i]);
    }
    batch.tokens.Append(Row("inputs", sample), key);
    std::ranges::copy(Row("types", sample), std::back_inserter(batch.types));
    if (Has("source")) batch.source.Append(Row("source", sample), key + 1);
    return OkStatus();
  }

  worker::v1::Trained Train(Rank& rank, const worker::v1::TrainTask& task) const {
    SoloCommunicator alone;
    worker::v1::Trained trained;
    Must(rank.trainer.Train(task, *this, alone, trained));
    return trained;
  }

  std::vector<double> Logits(Rank& rank) const {
    StageRunner runner(rank.device, *rank.model);
    for (int64_t sample = 0; sample < size(); ++sample) Must(Append(sample, 0, runner.batch()));
    runner.batch().targets.clear();
    return Download(rank.device,
                    runner.Forward({.recipe = rank.UseRecipe(rank.spec.precision().recipe())}))
        .values;
  }

  // Of the parameters that are not frozen.
  void ExpectLossAndGradients(Rank& rank, double tolerance) const {
    const worker::v1::TrainTask task = Attempt(rank.spec.precision().recipe(), size(), 3);
    const worker::v1::Trained trained = Train(rank, task);
    EXPECT_NEAR(trained.scores().loss_sum() / trained.scores().weight(), Expected("loss")[0],
                tolerance);
    for (const auto& [name, parameter] : rank.Parameters()) {
      if (parameter->frozen) continue;
      std::vector<double> actual = Download(rank.device, parameter->gradient).values;
      for (double& value : actual) value /= task.loss_scale();
      // Some are zero but for rounding, such as that of the keys' bias, so there is a floor.
      std::vector<double> expected = Expected("gradient/" + name);
      for (std::vector<double>* values : {&actual, &expected}) values->push_back(0.05);
      EXPECT_LT(RelativeError(actual, expected), tolerance) << name;
    }
  }

  // Through the cache, in FP32.
  void ExpectGenerated(Rank& rank) const {
    Decoder decoder(rank.device, *rank.model, *rank.UseRecipe("fp32"));
    std::vector<Ids> found;
    if (Has("source")) {
      const std::array sources = {Row("source", 0), Row("source", 1), Row("source", 2),
                                  Row("source", 3)};
      found = Must(
          SearchBeams(decoder, sources, {.beams = 3, .max_tokens = 9, .start = {2}, .end = 2}));
    }
    for (int64_t row = 0; row < size(); ++row)
      EXPECT_EQ(
          Has("source") ? found[row] : Must(Sample(decoder, Row("inputs", row), {.max_tokens = 8})),
          Row("generated", row));
  }

 private:
  Path folder_;
  StoredTensors expected_;
};

}  // namespace halfstep::testing
