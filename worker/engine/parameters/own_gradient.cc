#include "worker/engine/parameters/own_gradient.h"

#include <algorithm>

namespace halfstep {

OwnGradient::OwnGradient(Device& device, const ParameterStore& store)
    : device_(device), store_(store) {
  constexpr int64_t kElements = 32768;
  for (const ParameterLayout::Placement& placement : store.layout().placements) {
    const Range range = placement.range;
    for (int64_t begin = range.begin; begin < range.end; begin += kElements)
      chunks_.push_back({begin, static_cast<int32_t>(std::min(kElements, range.end - begin))});
  }
  if (chunks_.empty()) return;
  table_ = device.Allocate(DType::kI64, std::ssize(chunks_), kernels::kChunkColumns);
  rows_ = device.Allocate(DType::kF32, std::ssize(chunks_), 2);
  device.Upload(std::as_bytes(std::span(chunks_)), table_);
}

void OwnGradient::Begin(const Tensor& total, double scale, double error_factor) {
  total_ = total;
  scale_ = static_cast<float>(scale);
  error_factor_ = static_cast<float>(error_factor);
}

void OwnGradient::Take(Range range) {
  const Tensor& gradient = store_.gradients();
  if (error_factor_ != 1)
    device_.Run(kernels::Axpby{
        .alpha = error_factor_, .x = gradient.Columns(range), .out = gradient.Columns(range)});
  if (!total_) return;
  const auto first_from = [&](int64_t element) {
    return std::ranges::lower_bound(chunks_, element, {}, &kernels::Chunk::begin) - chunks_.begin();
  };
  const Range chunks{first_from(range.begin), first_from(range.end)};
  device_.Run(
      kernels::GradientStatistics{gradient, table_.Rows(chunks), scale_, rows_.Rows(chunks)});
  if (chunks.end == std::ssize(chunks_))
    device_.Run(kernels::ColumnSum{.in = rows_, .out = total_, .accumulate = true});
}

}  // namespace halfstep
