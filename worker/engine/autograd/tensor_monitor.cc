#include "worker/engine/autograd/tensor_monitor.h"

#include "common/status.h"

namespace halfstep {

void Gauges::Begin(Watch watch, kernels::Reading* table, int64_t size) {
  watch_ = table == nullptr ? Watch::kNothing : watch;  // As after a failed allocation.
  table_ = table;
  size_ = size;
  sites_.clear();
}

void Gauges::Declare(Slot slot, std::string_view name, DType dtype) {
  if (static_cast<size_t>(slot) == sites_.size()) sites_.push_back({name, segment_, dtype, dtype});
}

kernels::Gauge Gauges::OnValue(Slot slot) const {
  return At(ValueAt(static_cast<int64_t>(slot)), watch_ == Watch::kEverything);
}

kernels::Gauge Gauges::OnGradient(Slot slot, DType dtype) {
  DType& narrowest = sites_[static_cast<size_t>(slot)].gradient_type;
  if (LargestOf(dtype) < LargestOf(narrowest)) narrowest = dtype;
  kernels::Gauge gauge = At(GradientAt(static_cast<int64_t>(slot)), WatchesGradient(dtype));
  gauge.counts = watch_ == Watch::kEverything && dtype == DType::kF16;
  return gauge;
}

// Those in FP32 do not limit the scale, and the gradient's statistics cover them.
kernels::Gauge Gauges::OnWeightGradient(DType dtype) const {
  kernels::Gauge gauge = At(kWeightGradients, dtype == DType::kF16 && WatchesGradient(dtype));
  // No one reads these counts, but they make every back end gauge a product before rounding it.
  gauge.counts = watch_ == Watch::kEverything;
  return gauge;
}

bool Gauges::WatchesGradient(DType dtype) const {
  return watch_ == Watch::kEverything || (watch_ == Watch::kFp16Gradients && dtype == DType::kF16);
}

kernels::Gauge Gauges::At(int64_t place, bool wanted) const {
  if (!wanted) return {};
  HS_CHECK(place < size_);
  return {table_ + place};
}

}  // namespace halfstep
