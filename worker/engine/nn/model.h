// A model is its parameters and a list of segments. The trainer knows no more of it than that.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "common/objective.h"
#include "worker/engine/autograd/key_value_cache.h"
#include "worker/engine/autograd/parameter.h"
#include "worker/engine/autograd/tape.h"

namespace halfstep {

// Sequences on the device, packed end to end with no padding.
struct Tokens {
  Tensor ids;        // [1, n], I32.
  Tensor positions;  // [1, n], I32: each token's place in its sequence.
  Tensor keys;       // [1, n], I64: each token's random key.
  kernels::Sequences sequences;
  int64_t extent = 0;  // All positions are below this.
};

// A micro-batch.
struct Batch {
  Tokens tokens;
  Tensor types;  // [1, n], I32, for a masked language model.
  // For translation: the encoder's input, and the runs of `tokens` that read each of its sequences.
  Tokens source;
  kernels::Sequences readers;

  Tensor scored;   // [1, m], I32: the rows that the head runs on; optional.
  Tensor targets;  // [1, m], I32. Without them the head gives logits.
  // Multiplies each token's loss: the loss scale over the targets in the whole batch.
  float loss_weight = 0;
  float label_smoothing = 0;
  KeyValueCache* cache = nullptr;  // In generation.
};

// What one segment hands to the next.
struct Bundle {
  Variable hidden;
  Variable memory;  // An encoder's output.
  // From the last segment: kernels::CrossEntropy's results, or else the logits.
  Array scores;
};

// The unit of gradient exchange: the embedding, a block, or the head.
struct Segment {
  std::string name;
  // Those that it is the first to use. Their gradients are complete when its backward pass ends.
  std::vector<Parameter*> parameters;
  std::function<Bundle(Tape&, const Batch&, const Bundle&)> forward;
  std::vector<Parameter*> reused;  // Those of earlier segments that it uses too.
  int64_t work = 0;                // Multiplications for each token, in its matrix products.
};

// Low-rank adapters beside the linear layers.
struct LoraOptions {
  int64_t rank = 0;  // 0 for none.
  double alpha = 0;
  std::vector<std::string> targets;  // Globs over a layer's name, or over its end; none for all.
};

// It adds scale * up * down to a weight.
struct Adapter {
  Parameter* down = nullptr;  // [rank, in]
  Parameter* up = nullptr;    // [out, rank]
  float scale = 1;
  bool transposed = false;  // The weight is [in, out].
};

// How Hugging Face files hold a model.
struct FileLayout {
  // A list of blocks: `prefix` and a number start their parameters' names.
  struct Stack {
    std::string prefix;
    std::string key;              // The config's, for their number.
    std::vector<int64_t> stored;  // Each one's number in the pretrained model, if that differs.
  };

  std::string base_prefix;  // Files of the model without its head leave this out.
  std::vector<Stack> stacks;
  std::map<std::string, std::vector<std::string>> aliases;  // By parameter.
  // Globs. These parameters start afresh if a file lacks them.
  std::vector<std::string> optional;
  // Globs. These tensors take no part in training, and go to the export as they are.
  std::vector<std::string> carried;
};

class Model {
 public:
  Model() = default;
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  // Declare a parameter just before the first segment that uses it. Later ones may Reuse it.
  Parameter& Declare(std::string name, std::vector<int64_t> shape, Initializer initializer) {
    Parameter& parameter =
        parameters_.emplace_back(Parameter{std::move(name), std::move(shape), initializer});
    next_.parameters.push_back(&parameter);
    return parameter;
  }

  // Keeps a module's name for as long as the model lasts.
  std::string_view Name(std::string name) { return names_.emplace_back(std::move(name)); }

  // These two are about the next segment.
  void Reuse(Parameter* parameter) { next_.reused.push_back(parameter); }
  void CountWork(int64_t multiplications) { next_.work += multiplications; }

  void AddSegment(std::string name, decltype(Segment::forward) forward) {
    next_.name = std::move(name);
    next_.forward = std::move(forward);
    segments_.push_back(std::exchange(next_, {}));
  }

  // The segments so far are the encoder.
  void EndEncoder() { encoder_segments_ = segments_.size(); }

  const std::vector<Segment>& segments() const { return segments_; }
  size_t encoder_segments() const { return encoder_segments_; }
  // In the order that they were declared.
  std::vector<Parameter*> parameters() const {
    std::vector<Parameter*> all;
    for (const Segment& segment : segments_)
      all.insert(all.end(), segment.parameters.begin(), segment.parameters.end());
    return all;
  }

  int64_t CountParameters(bool frozen) const {
    int64_t count = 0;
    for (const Parameter& parameter : parameters_)
      count += parameter.frozen == frozen ? parameter.elements() : 0;
    return count;
  }
  int64_t CountParameters() const { return CountParameters(true) + CountParameters(false); }

  Objective objective = Objective::kNextToken;
  int64_t vocabulary = 0;
  int64_t width = 0;  // Of what one segment hands to the next.
  int64_t token_types = 0;
  int64_t positions = 0;           // The longest sequence that it takes.
  std::string positions_key;       // The config key that sets that.
  std::string config_json;         // With the defaults filled in.
  std::string config_fingerprint;  // Of the keys that bear on training.
  FileLayout layout;
  // Those with a row or an element for each token: the embedding, the head, and the head's bias.
  std::vector<const Parameter*> by_token;
  LoraOptions lora;                              // Set before any layer is made.
  std::map<const Parameter*, Adapter> adapters;  // By the weight that each adds to.

 private:
  std::deque<Parameter> parameters_;
  std::deque<std::string> names_;
  Segment next_;
  std::vector<Segment> segments_;
  size_t encoder_segments_ = 0;
};

}  // namespace halfstep
