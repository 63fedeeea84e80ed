// A model is its parameters and a list of segments. The trainer knows nothing else about a model.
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

// Tokens views sequences on the device, packed end to end with no padding.
struct Tokens {
  Tensor ids;                    // [1, n], I32.
  Tensor positions;              // [1, n], I32: each token's place in its sequence.
  Tensor keys;                   // [1, n], I64: each token's random key, for dropout.
  kernels::Sequences sequences;  // Where each sequence starts and ends.
  int64_t extent = 0;            // Every entry of `positions` is below `extent`.
};

// A Batch views one micro-batch on the device, and owns none of its memory.
struct Batch {
  Tokens tokens;  // The model's input; in translation, the decoder's input.
  Tensor types;   // [1, n], I32: the token type ids of a masked language model.
  Tokens source;  // The encoder's input, in translation.
  // The runs of `tokens` that attend to each sequence of `source`.
  kernels::Sequences readers;

  Tensor scored;   // [1, m], I32: the rows that the head runs on; empty for all rows.
  Tensor targets;  // [1, m], I32: the labels. Without labels, the head returns logits.
  // The factor on each token's loss: the loss scale over the number of targets in the whole batch.
  float loss_weight = 0;
  float label_smoothing = 0;       // The share of each label that is spread over all classes.
  KeyValueCache* cache = nullptr;  // Null except in generation.
};

// A Bundle is what one segment hands to the next.
struct Bundle {
  Variable hidden;  // [tokens, hidden_size]: the hidden states.
  Variable memory;  // The encoder's output, in an encoder-decoder model.
  // The last segment's result: that of kernels::CrossEntropy, or the logits if there are no labels.
  Array scores;
};

// A Segment is the embedding, one block, or the head. Gradients are exchanged, activations are
// recomputed and pipeline stages are cut by segment.
struct Segment {
  std::string name;  // The module's name in `transformers`, such as "model.layers.0".
  // The parameters that no earlier segment uses. Their gradients are complete when this segment's
  // backward pass ends.
  std::vector<Parameter*> parameters;
  // Runs the segment on the previous segment's Bundle, and records the backward pass on the tape.
  std::function<Bundle(Tape&, const Batch&, const Bundle&)> forward;
  std::vector<Parameter*> reused;  // The parameters that are shared with earlier segments.
  int64_t work = 0;                // Multiplications for each token, in the matrix products.
};

// LoraOptions chooses the linear layers that get a low-rank adapter, and the adapters' size.
struct LoraOptions {
  int64_t rank = 0;  // 0 for no adapters.
  double alpha = 0;  // An adapter's output is scaled by alpha / rank.
  // Globs over a layer's name, or over the end of the name. An empty list chooses every layer.
  std::vector<std::string> targets;
};

// A LoRA Adapter adds scale * lora_b * lora_a to the weight of a linear layer.
struct Adapter {
  Parameter* lora_a = nullptr;  // [rank, in]
  Parameter* lora_b = nullptr;  // [out, rank]
  float scale = 1;              // alpha / rank
  bool transposed = false;      // Whether the layer's weight is [in, out].
};

// A FileLayout says how Hugging Face files name a model's tensors.
struct FileLayout {
  // A Stack is a list of blocks, whose parameters' names start with `prefix` and a number.
  struct Stack {
    std::string prefix;  // Such as "model.layers.".
    std::string key;     // The config key that holds the number of blocks.
    // Each block's number in the pretrained model; empty if the blocks keep their numbers.
    std::vector<int64_t> stored;
  };

  std::string base_prefix;    // The prefix that files of the model without its head leave out.
  std::vector<Stack> stacks;  // Empty if all layers share one block.
  // The other names that a file may have for a parameter, by the parameter's name.
  std::map<std::string, std::vector<std::string>> aliases;
  // Globs over the parameters that are initialised afresh if a file lacks them.
  std::vector<std::string> optional;
  // Globs over the tensors that take no part in training, and go to the export unchanged.
  std::vector<std::string> carried;
};

// A Model owns its parameters' descriptions and its segments, but no device memory. An architecture
// builds a model front to back: Declare, Reuse and CountWork describe the next segment, and
// AddSegment closes that segment.
class Model {
 public:
  Model() = default;
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  // Adds the parameter `name` to the next segment, which must be the first to use the parameter.
  // The reference stays valid for as long as the model lasts.
  Parameter& Declare(std::string name, std::vector<int64_t> shape, Initializer initializer) {
    Parameter& parameter =
        parameters_.emplace_back(Parameter{std::move(name), std::move(shape), initializer});
    next_.parameters.push_back(&parameter);
    return parameter;
  }

  // Stores a module's `name`, and returns a view that is valid for as long as the model lasts.
  std::string_view Name(std::string name) { return names_.emplace_back(std::move(name)); }

  // Records that the next segment also uses `parameter`, which an earlier segment declared.
  void Reuse(Parameter* parameter) { next_.reused.push_back(parameter); }
  // Adds `multiplications` for each token to the next segment's work, which balances the stages.
  void CountWork(int64_t multiplications) { next_.work += multiplications; }

  // Appends the segment `name`, which runs `forward` and holds the parameters that were declared
  // since the previous segment.
  void AddSegment(std::string name, decltype(Segment::forward) forward) {
    next_.name = std::move(name);
    next_.forward = std::move(forward);
    segments_.push_back(std::exchange(next_, {}));
  }

  // Marks the segments that have been added so far as the encoder.
  void EndEncoder() { encoder_segments_ = segments_.size(); }

  // Returns the segments in the order of the forward pass.
  const std::vector<Segment>& segments() const { return segments_; }
  // Returns how many of the first segments are the encoder; 0 unless a decoder follows.
  size_t encoder_segments() const { return encoder_segments_; }
  // Returns every parameter once, in the order of declaration.
  std::vector<Parameter*> parameters() const {
    std::vector<Parameter*> all;
    for (const Segment& segment : segments_)
      all.insert(all.end(), segment.parameters.begin(), segment.parameters.end());
    return all;
  }

  // Counts the elements of the frozen parameters if `frozen`, and otherwise of the trained ones.
  int64_t CountParameters(bool frozen) const {
    int64_t count = 0;
    for (const Parameter& parameter : parameters_)
      count += parameter.frozen == frozen ? parameter.elements() : 0;
    return count;
  }
  // Counts the elements of all parameters, frozen or trained.
  int64_t CountParameters() const { return CountParameters(true) + CountParameters(false); }

  Objective objective = Objective::kNextToken;  // The task that the head is trained for.
  int64_t vocabulary = 0;                       // The config's vocab_size.
  int64_t hidden_size = 0;                      // The columns of Bundle::hidden between segments.
  int64_t token_types = 0;         // The config's type_vocab_size; 0 without token types.
  int64_t positions = 0;           // The length of the longest sequence that the model takes.
  std::string positions_key;       // The config key that sets `positions`.
  std::string config_json;         // The export's config.json, with the defaults filled in.
  std::string config_fingerprint;  // A checksum of the config keys that bear on training.
  FileLayout layout;               // How pretrained and exported files name the tensors.
  // The parameters with a row or an element for each token: the embedding, the head and its bias.
  std::vector<const Parameter*> by_token;
  LoraOptions lora;  // Linear layers read `lora` when they are made, so set it before them.
  std::map<const Parameter*, Adapter> adapters;  // The LoRA adapters, by the weight they add to.

 private:
  std::deque<Parameter> parameters_;
  std::deque<std::string> names_;
  Segment next_;
  std::vector<Segment> segments_;
  size_t encoder_segments_ = 0;
};

}  // namespace halfstep
