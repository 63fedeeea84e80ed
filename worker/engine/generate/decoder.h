#pragma once

#include <optional>

#include "worker/engine/pipeline/stage_transport.h"
#include "worker/engine/pipeline/staged_batch.h"

namespace halfstep {

using Ids = std::vector<int32_t>;

// Runs a model a token at a time, on some sequences at once. Its parameters must have weights for
// the recipe. Each call waits for the device.
class Decoder {
 public:
  // In a pipeline, every stage of a lane makes the same calls, and gets the same logits.
  struct Stage {
    Range segments;
    const StageTransport* relay = nullptr;  // Null for a whole model, and then so is `lane`.
    Communicator* lane = nullptr;
  };

  Decoder(Device& device, const Model& model, const Recipe& recipe)
      : Decoder(device, model, recipe, {{0, std::ssize(model.segments())}}) {}
  Decoder(Device& device, const Model& model, const Recipe& recipe, const Stage& stage)
      : device_(device),
        model_(model),
        recipe_(recipe),
        stage_(stage),
        tape_(device),
        staged_(device) {}

  const Model& model() const { return model_; }

  // Starts `count` sequences from `prompt`, which may each grow by `most_steps`. A model that
  // translates takes `sources`, and deals the sequences to them in equal runs.
  Status Begin(const Ids& prompt, int64_t count, int64_t most_steps,
               std::span<const Ids> sources = {});
  // Sequence i becomes what sequence parents[i] was, with tokens[i] after it.
  Status Step(std::span<const int32_t> tokens, std::span<const int32_t> parents);
  // For a masked language model. The results are of these places in one sequence.
  Status Read(const Ids& tokens, const Ids& places);

  // For the token that comes next in a sequence. A call that would leave a NaN is kAborted.
  std::span<const float> logits(int64_t sequence) const {
    return std::span(logits_).subspan(sequence * model_.vocabulary, model_.vocabulary);
  }
  // A logit less this is a log-probability.
  float LogSum(int64_t sequence) const { return losses_[2 * sequence] + logits(sequence)[0]; }

 private:
  // The segments from `first` on.
  Status Run(int64_t first);
  StatusOr<Array> ComputeLogits(const Batch& batch, int64_t first);

  Device& device_;
  const Model& model_;
  const Recipe& recipe_;
  const Stage stage_;
  Tape tape_;
  StagedBatch staged_;
  HostBatch host_;
  std::optional<KeyValueCache> cache_;
  int32_t length_ = 0;  // Of every sequence.
  std::vector<float> logits_;
  std::vector<float> losses_;  // Against token 0.
};

}  // namespace halfstep
