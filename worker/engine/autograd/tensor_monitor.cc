#include "worker/engine/autograd/tensor_monitor.h"

#include "common/status.h"

namespace halfstep {

void TensorMonitors::Begin(Watch watch, kernels::TensorStats* table, int64_t size) {
  watch_ = table == nullptr ? Watch::kNothing : watch;  // As after a failed allocation.
  table_ = table;
  size_ = size;
  sites_.clear();
}

void TensorMonitors::Declare(Slot slot, std::string_view name, DType dtype) {
  if (static_cast<size_t>(slot) == sites_.size()) sites_.push_back({name, segment_, dtype, dtype});
}

kernels::TensorMonitor TensorMonitors::OnValue(Slot slot) const {
  return At(ValueAt(static_cast<int64_t>(slot)), watch_ == Watch::kEverything);
}

kernels::TensorMonitor TensorMonitors::OnGradient(Slot slot, DType dtype) {
  DType& narrowest = sites_[static_cast<size_t>(slot)].gradient_type;
  if (LargestOf(dtype) < LargestOf(narrowest)) narrowest = dtype;
  kernels::TensorMonitor monitor =
      At(GradientAt(static_cast<int64_t>(slot)), WatchesGradient(dtype));
  monitor.counts = watch_ == Watch::kEverything && dtype == DType::kF16;
  return monitor;
}

// Those in FP32 do not limit the scale, and the gradient's statistics cover them.
kernels::TensorMonitor TensorMonitors::OnWeightGradient(DType dtype) const {
  kernels::TensorMonitor monitor =
      At(kWeightGradients, dtype == DType::kF16 && WatchesGradient(dtype));
  // No one reads these counts, but they make every back end monitor a product before rounding it.
  monitor.counts = watch_ == Watch::kEverything;
  return monitor;
}

bool TensorMonitors::WatchesGradient(DType dtype) const {
  return watch_ == Watch::kEverything || (watch_ == Watch::kFp16Gradients && dtype == DType::kF16);
}

kernels::TensorMonitor TensorMonitors::At(int64_t place, bool wanted) const {
  if (!wanted) return {};
  HS_CHECK(place < size_);
  return {table_ + place};
}

}  // namespace halfstep
