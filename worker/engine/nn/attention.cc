#include "worker/engine/nn/attention.h"

#include <bit>
#include <cmath>

namespace halfstep::nn {
namespace {

Variable Project(Tape& tape, const Variable& x, const Linear& projection,
                 const std::optional<Norm>& head_norm) {
  return head_norm ? head_norm->PerHead(tape, projection(tape, x)) : projection(tape, x);
}

}  // namespace

Array RotaryEmbedding::Table(Device& device, int64_t positions) const {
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
  if (options.scale == 0) options_.scale = 1 / std::sqrt(options.head_dim);
}

Variable AttentionCore::SelfAttend(Tape& tape, const Batch& batch, const Tokens& tokens,
                                   const ops::Heads& query, const ops::Heads& key,
                                   const ops::Heads& value) const {
  return ops::Attend(tape, name_, query, key, value,
                     {.query_sequences = tokens.sequences,
                      .key_sequences = tokens.sequences,
                      .head_size = options_.head_dim,
                      .scale = static_cast<float>(options_.scale),
                      .causal = options_.causal,
                      .dropout = dropout_.Mask(tape, tokens),
                      .angles = options_.rope.Table(tape.device(), tokens.extent),
                      .positions = tokens.positions,
                      .cache = options_.causal ? batch.cache : nullptr});
}

Variable AttentionCore::CrossAttend(Tape& tape, const Batch& batch, const ops::Heads& query,
                                    const ops::Heads& key, const ops::Heads& value) const {
  return ops::Attend(tape, name_, query, key, value,
                     {.query_sequences = batch.readers,
                      .key_sequences = batch.source.sequences,
                      .head_size = options_.head_dim,
                      .scale = static_cast<float>(options_.scale),
                      .dropout = dropout_.Mask(tape, batch.tokens)});
}

Attention::Attention(Model& model, const std::string& name, const Shape& shape,
                     const AttentionCore::Options& options, double init_std)
    : shape_(shape),
      options_(options),
      q_proj_(model, name + shape.projection_names[0],
              {.in = shape.hidden_size,
               .out = shape.num_heads * options.head_dim,
               .bias = shape.qkv_bias},
              init_std),
      k_proj_(model, name + shape.projection_names[1],
              {.in = shape.hidden_size,
               .out = shape.num_key_value_heads * options.head_dim,
               .bias = shape.qkv_bias},
              init_std),
      v_proj_(model, name + shape.projection_names[2],
              {.in = shape.hidden_size,
               .out = shape.num_key_value_heads * options.head_dim,
               .bias = shape.qkv_bias},
              init_std),
      core_(model, name, name + ".dropout", options),
      stacked_name_(model.Name(name + ".qkv_proj")) {
  if (!shape.qk_norm_epsilon) return;
  q_norm_.emplace(model, name + ".q_norm", options.head_dim, *shape.qk_norm_epsilon,
                  Norm::Kind::kRms);
  k_norm_.emplace(model, name + ".k_norm", options.head_dim, *shape.qk_norm_epsilon,
                  Norm::Kind::kRms);
}

Attention Attention::SharingWeights(Model& model, const std::string& name) const {
  Attention shared = *this;
  shared.core_ = AttentionCore(model, name, name + ".dropout", options_);
  return shared;
}

Variable Attention::SelfAttend(Tape& tape, const Batch& batch, const Tokens& tokens,
                               const Variable& x) const {
  if (const auto weights = Stacked({&q_proj_, &k_proj_, &v_proj_}); weights && !q_norm_) {
    const Variable all = ops::StackedLinear(tape, stacked_name_, x, *weights);
    const int64_t key_heads = shape_.num_key_value_heads;
    const int64_t key_width = key_heads * options_.head_dim;
    return core_.SelfAttend(tape, batch, tokens, {all, shape_.num_heads, 2 * key_width},
                            {all, key_heads, key_width}, {all, key_heads, 0});
  }
  const ops::Heads query{Project(tape, x, q_proj_, q_norm_), shape_.num_heads};
  const ops::Heads key{Project(tape, x, k_proj_, k_norm_), shape_.num_key_value_heads};
  const ops::Heads value{v_proj_(tape, x), shape_.num_key_value_heads};
  return core_.SelfAttend(tape, batch, tokens, query, key, value);
}

Variable Attention::CrossAttend(Tape& tape, const Batch& batch, const Variable& x,
                                const Variable& memory) const {
  const auto project = [&](const Linear& linear, const std::optional<Norm>& norm) -> ops::Heads {
    const auto compute = [&] { return Project(tape, memory, linear, norm); };
    return {batch.cache == nullptr ? compute() : batch.cache->Once(compute),
            shape_.num_key_value_heads};
  };
  const ops::Heads query{Project(tape, x, q_proj_, q_norm_), shape_.num_heads};
  const ops::Heads key = project(k_proj_, k_norm_);
  const ops::Heads value = project(v_proj_, std::nullopt);
  return core_.CrossAttend(tape, batch, query, key, value);
}

}  // namespace halfstep::nn
