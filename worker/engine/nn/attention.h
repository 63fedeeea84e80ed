#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "worker/engine/autograd/attention.h"
#include "worker/engine/nn/layers.h"

namespace halfstep::nn {

// The table that kernels::Rotary reads. Copies share it, and it grows as longer sequences come.
class RotaryAngles {
 public:
  // For a model without rotary positions.
  RotaryAngles() = default;
  // In radians a position, for each pair of a head's elements.
  explicit RotaryAngles(std::vector<float> frequencies)
      : state_(std::make_shared<State>(State{std::move(frequencies)})) {}

  Array For(Device& device, int64_t positions) const;

 private:
  struct State {
    std::vector<float> frequencies;
    Array table;
  };
  std::shared_ptr<State> state_;
};

// What lies between the projections of an attention layer.
class AttentionCore {
 public:
  struct Options {
    int64_t head_size = 1;
    double scale = 0;  // 0 for one over the root of the head size.
    bool causal = false;
    double dropout = 0;
    RotaryAngles angles;
  };

  // `dropout_name` keys the mask.
  AttentionCore(Model& model, const std::string& name, const std::string& dropout_name,
                const Options& options);

  // Each of the `tokens` attends to its own sequence.
  Variable Within(Tape& tape, const Batch& batch, const Tokens& tokens, const ops::Heads& query,
                  const ops::Heads& key, const ops::Heads& value) const;
  // Each of the batch's tokens attends to its source.
  Variable Across(Tape& tape, const Batch& batch, const ops::Heads& query, const ops::Heads& key,
                  const ops::Heads& value) const;

 private:
  std::string_view name_;
  Dropout dropout_;
  Options options_;
};

// Attention with a projection each for queries, keys and values, and without that of its output.
class Attention {
 public:
  struct Shape {
    int64_t width = 0;
    int64_t heads = 1;
    int64_t key_heads = 1;
    bool bias = true;
    std::array<const char*, 3> parts = {".q_proj", ".k_proj", ".v_proj"};
  };

  Attention(Model& model, const std::string& name, const Shape& shape,
            const AttentionCore::Options& options, double deviation);

  // The same weights with masks of its own, for a block that is used again.
  Attention Again(Model& model, const std::string& name) const;

  Variable Within(Tape& tape, const Batch& batch, const Tokens& tokens, const Variable& x) const;
  Variable Across(Tape& tape, const Batch& batch, const Variable& x, const Variable& memory) const;

 private:
  Shape shape_;
  AttentionCore::Options options_;
  Linear query_;
  Linear key_;
  Linear value_;
  AttentionCore core_;
};

}  // namespace halfstep::nn
