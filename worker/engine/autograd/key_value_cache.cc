#include "worker/engine/autograd/key_value_cache.h"

#include <algorithm>

namespace halfstep {

void KeyValueCache::Advance(std::span<const int32_t> parents) {
  old_rows_ = offsets_.back();
  std::vector<int32_t> sources;
  std::vector<int32_t> offsets = {0};
  for (size_t sequence = 0; sequence < parents.size(); ++sequence) {
    for (int32_t row = offsets_[parents[sequence]]; row < offsets_[parents[sequence] + 1]; ++row)
      sources.push_back(row);
    sources.push_back(static_cast<int32_t>(old_rows_ + sequence));
    longest_ = std::max(longest_, std::ssize(sources) - offsets.back());
    offsets.push_back(static_cast<int32_t>(sources.size()));
  }
  HS_CHECK(std::max(std::ssize(sources), old_rows_ + std::ssize(parents)) <= max_rows_);
  sources_ = device_.UploadRow<int32_t>(DType::kI32, sources);
  device_offsets_ = device_.UploadRow<int32_t>(DType::kI32, offsets);
  offsets_ = std::move(offsets);
  next_layer_ = next_constant_ = 0;
}

void KeyValueCache::Extend(kernels::Attention& attention) {
  const int64_t width = attention.key.columns;
  const auto allocate = [&] {
    return device_.AllocatePadded(attention.key.dtype, max_rows_, 2 * width);
  };
  if (old_rows_ == 0) layers_.push_back(allocate());
  Array& layer = layers_[next_layer_++];
  const Tensor fresh = layer.Rows({old_rows_, old_rows_ + attention.key.rows});
  device_.Run(kernels::Axpby{.x = attention.key, .out = fresh.Columns({0, width})});
  device_.Run(kernels::Axpby{.x = attention.value, .out = fresh.Columns({width, 2 * width})});
  if (old_rows_ == 0) return;

  Array next = allocate();
  const Tensor kept = next.Rows({0, offsets_.back()});
  device_.Run(kernels::Gather{
      .table = layer.Rows({0, old_rows_ + fresh.rows}), .indices = sources_, .out = kept});
  layer = std::move(next);
  attention.key = kept.Columns({0, width});
  attention.value = kept.Columns({width, 2 * width});
  attention.key_sequences = {device_offsets_, longest_};
  attention.causal = false;  // Its one query is the last.
}

Variable KeyValueCache::Once(absl::FunctionRef<Variable()> compute) {
  if (next_constant_ == constants_.size()) constants_.push_back(compute());
  return constants_[next_constant_++];
}

}  // namespace halfstep
