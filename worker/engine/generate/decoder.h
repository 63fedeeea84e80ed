#pragma once

#include <optional>

#include "worker/engine/pipeline/stage_transport.h"
#include "worker/engine/pipeline/staged_batch.h"

namespace halfstep {

// A sequence of token ids.
using Ids = std::vector<int32_t>;

// Runs a model a token at a time, on several sequences at once. The model's parameters must have
// weights for the recipe. Begin, Step and Read wait for the device, and return kAborted if the
// logits are not finite.
class Decoder {
 public:
  // One rank's part of a split model. Every stage of `pipeline` makes the same calls, and gets the
  // same logits. The pointers are not owned, and are null for a whole model.
  struct Stage {
    Range segments;
    const StageTransport* transport =
        nullptr;  // Null for a whole model, and then so is `pipeline`.
    Communicator* pipeline = nullptr;
  };

  // Runs the whole of `model`. All arguments must outlive the decoder.
  Decoder(Device& device, const Model& model, const Recipe& recipe)
      : Decoder(device, model, recipe, {{0, std::ssize(model.segments())}}) {}
  // Runs only the segments of `stage`.
  Decoder(Device& device, const Model& model, const Recipe& recipe, const Stage& stage)
      : device_(device),
        model_(model),
        recipe_(recipe),
        stage_(stage),
        tape_(device),
        staged_(device) {}

  const Model& model() const { return model_; }

  // Starts `count` sequences from `prompt`, which may each grow by `max_steps`. A model that
  // translates takes `sources`, and deals the sequences to them in equal runs.
  Status Begin(const Ids& prompt, int64_t count, int64_t max_steps,
               std::span<const Ids> sources = {});
  // Makes sequence i what sequence parents[i] was, with tokens[i] after it, and computes new
  // logits.
  Status Step(std::span<const int32_t> tokens, std::span<const int32_t> parents);
  // Runs a masked language model on `tokens`. logits(i) is then for position places[i].
  Status Read(const Ids& tokens, const Ids& places);

  // Returns the logits of the next token of `sequence`, which are valid until the model runs again.
  std::span<const float> logits(int64_t sequence) const {
    return std::span(logits_).subspan(sequence * model_.vocabulary, model_.vocabulary);
  }
  // Returns the log-sum-exp of logits(sequence). A logit less this is a log-probability.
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
