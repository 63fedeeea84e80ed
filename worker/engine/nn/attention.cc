#include "worker/engine/nn/attention.h"

#include <bit>
#include <cmath>

namespace halfstep::nn {

Array RotaryAngles::For(Device& device, int64_t positions) const {
  if (state_ == nullptr || state_->frequencies.empty()) return {};
  auto& [frequencies, table] = *state_;
  if (table && table.rows >= positions) return table;
  const auto rows = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(positions)));
  const int64_t pairs = std::ssize(frequencies);
  std::vector<float> values(rows * 2 * pairs);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      // Rounded to FP32 first, as it was when the pretrained models learnt.
      const double angle = static_cast<float>(row) * frequencies[pair];
      values[row * 2 * pairs + pair] = static_cast<float>(std::cos(angle));
      values[row * 2 * pairs + pairs + pair] = static_cast<float>(std::sin(angle));
    }
  }
  table = device.Allocate(DType::kF32, rows, 2 * pairs);
  device.Upload(std::as_bytes(std::span(values)), table);
  return table;
}

AttentionCore::AttentionCore(Model& model, const std::string& name, const std::string& dropout_name,
                             const Options& options)
    : name_(model.Name(name)), dropout_(model, dropout_name, options.dropout), options_(options) {
  if (options.scale == 0) options_.scale = 1 / std::sqrt(options.head_size);
}

Variable AttentionCore::Within(Tape& tape, const Batch& batch, const Tokens& tokens,
                               const ops::Heads& query, const ops::Heads& key,
                               const ops::Heads& value) const {
  return ops::Attend(tape, name_, query, key, value,
                     {.query_sequences = tokens.sequences,
                      .key_sequences = tokens.sequences,
                      .head_size = options_.head_size,
                      .scale = static_cast<float>(options_.scale),
                      .causal = options_.causal,
                      .dropout = dropout_.Mask(tape, tokens),
                      .angles = options_.angles.For(tape.device(), tokens.extent),
                      .positions = tokens.positions,
                      .cache = options_.causal ? batch.cache : nullptr});
}

Variable AttentionCore::Across(Tape& tape, const Batch& batch, const ops::Heads& query,
                               const ops::Heads& key, const ops::Heads& value) const {
  return ops::Attend(tape, name_, query, key, value,
                     {.query_sequences = batch.readers,
                      .key_sequences = batch.source.sequences,
                      .head_size = options_.head_size,
                      .scale = static_cast<float>(options_.scale),
                      .dropout = dropout_.Mask(tape, batch.tokens)});
}

Attention::Attention(Model& model, const std::string& name, const Shape& shape,
                     const AttentionCore::Options& options, double deviation)
    : shape_(shape),
      options_(options),
      query_(model, name + shape.parts[0],
             {.in = shape.width, .out = shape.heads * options.head_size, .bias = shape.bias},
             deviation),
      key_(model, name + shape.parts[1],
           {.in = shape.width, .out = shape.key_heads * options.head_size, .bias = shape.bias},
           deviation),
      value_(model, name + shape.parts[2],
             {.in = shape.width, .out = shape.key_heads * options.head_size, .bias = shape.bias},
             deviation),
      core_(model, name, name + ".dropout", options) {}

Attention Attention::Again(Model& model, const std::string& name) const {
  Attention again = *this;
  again.core_ = AttentionCore(model, name, name + ".dropout", options_);
  return again;
}

Variable Attention::Within(Tape& tape, const Batch& batch, const Tokens& tokens,
                           const Variable& x) const {
  const ops::Heads query{query_(tape, x), shape_.heads};
  const ops::Heads key{key_(tape, x), shape_.key_heads};
  const ops::Heads value{value_(tape, x), shape_.key_heads};
  return core_.Within(tape, batch, tokens, query, key, value);
}

Variable Attention::Across(Tape& tape, const Batch& batch, const Variable& x,
                           const Variable& memory) const {
  const auto project = [&](const Linear& linear) -> ops::Heads {
    const auto compute = [&] { return linear(tape, memory); };
    return {batch.cache == nullptr ? compute() : batch.cache->Once(compute), shape_.key_heads};
  };
  const ops::Heads query{query_(tape, x), shape_.heads};
  const ops::Heads key = project(key_);
  const ops::Heads value = project(value_);
  return core_.Across(tape, batch, query, key, value);
}

}  // namespace halfstep::nn
