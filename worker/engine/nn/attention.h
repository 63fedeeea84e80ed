#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "worker/engine/autograd/attention.h"
#include "worker/engine/nn/layers.h"

namespace halfstep::nn {

// RotaryEmbedding holds the cosines and sines of rotary position embeddings (RoPE), as the table
// that kernels::Rotary reads. Copies share one table, so they must stay on one thread and device.
class RotaryEmbedding {
 public:
  // Makes an embedding that rotates nothing, for a model without RoPE.
  RotaryEmbedding() = default;
  // Makes an embedding that rotates pair i of each head by `frequencies[i]` radians a position.
  explicit RotaryEmbedding(std::vector<float> frequencies)
      : state_(std::make_shared<State>(State{std::move(frequencies)})) {}

  // Returns the table on `device`, grown to at least `positions` rows; empty without RoPE.
  Array Table(Device& device, int64_t positions) const;

 private:
  struct State {
    std::vector<float> frequencies;
    Array table;
  };
  std::shared_ptr<State> state_;
};

// AttentionCore is scaled dot-product attention with RoPE and dropout, and has no parameters.
class AttentionCore {
 public:
  // Options holds the settings of attention that do not depend on the projections.
  struct Options {
    int64_t head_dim = 1;  // The elements in one head.
    double scale = 0;      // The factor on the scores; 0 for 1 / sqrt(head_dim).
    bool causal = false;   // Whether self-attention hides later tokens.
    double dropout = 0;    // The probability of dropping an attention weight.
    RotaryEmbedding rope;  // Rotates the queries and keys of self-attention.
  };

  // Makes the module `name`. `dropout_name` seeds the dropout mask.
  AttentionCore(Model& model, const std::string& name, const std::string& dropout_name,
                const Options& options);

  // Lets each of `tokens` attend to its own sequence, and returns [tokens, heads * head_dim].
  // Causal attention also reads and extends `batch.cache`, if there is one.
  Variable SelfAttend(Tape& tape, const Batch& batch, const Tokens& tokens, const ops::Heads& query,
                      const ops::Heads& key, const ops::Heads& value) const;
  // Lets each of `batch.tokens` attend to its sequence in `batch.source`, which `key` and `value`
  // come from, and returns [tokens, heads * head_dim].
  Variable CrossAttend(Tape& tape, const Batch& batch, const ops::Heads& query,
                       const ops::Heads& key, const ops::Heads& value) const;

 private:
  std::string_view name_;
  Dropout dropout_;
  Options options_;
};

// Attention is multi-head or grouped-query attention with separate q_proj, k_proj and v_proj. The
// caller owns the output projection, which is fused with the residual sum.
class Attention {
 public:
  // A Shape describes the parameters of an Attention.
  struct Shape {
    int64_t hidden_size = 0;          // The features of the input.
    int64_t num_heads = 1;            // The query heads.
    int64_t num_key_value_heads = 1;  // Must divide num_heads.
    bool qkv_bias = true;             // Whether the three projections have biases.
    // The epsilon of q_norm and k_norm, RMSNorms over each head before RoPE; unset for no norms.
    std::optional<double> qk_norm_epsilon;
    // What follows the module's name in the names of the three projections.
    std::array<const char*, 3> projection_names = {".q_proj", ".k_proj", ".v_proj"};
  };

  // Declares the projections and norms of the module `name`. The projections' weights start normal
  // with a standard deviation of `init_std`.
  Attention(Model& model, const std::string& name, const Shape& shape,
            const AttentionCore::Options& options, double init_std);

  // Returns a module `name` that shares these weights but draws other dropout masks, for a model
  // that runs one block several times.
  Attention SharingWeights(Model& model, const std::string& name) const;

  // Runs self-attention on `x`, which has one row for each of `tokens`, and returns
  // [tokens, num_heads * head_dim].
  Variable SelfAttend(Tape& tape, const Batch& batch, const Tokens& tokens,
                      const Variable& x) const;
  // Runs cross-attention from `x` to the encoder's output `memory`, and returns
  // [tokens, num_heads * head_dim]. With `batch.cache`, `memory` is projected only once.
  Variable CrossAttend(Tape& tape, const Batch& batch, const Variable& x,
                       const Variable& memory) const;

 private:
  Shape shape_;
  AttentionCore::Options options_;
  Linear q_proj_;
  Linear k_proj_;
  Linear v_proj_;
  std::optional<Norm> q_norm_;
  std::optional<Norm> k_norm_;
  AttentionCore core_;
  std::string_view stacked_name_;  // Of the three projections as one product.
};

}  // namespace halfstep::nn
