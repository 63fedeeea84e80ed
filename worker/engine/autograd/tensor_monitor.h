#pragma once

#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace halfstep {

// An activation's number. Slots count up through a forward pass, the same in every micro-batch.
enum class Slot : int32_t {};

// Hands out the monitors of one attempt: one for each activation and one for its gradient, which
// all micro-batches share. A monitor that is not wanted comes back empty.
class TensorMonitors {
 public:
  // Which tensors are monitored.
  enum class Watch : uint8_t { kNothing, kFp16Gradients, kEverything };

  // Describes the activation that has one slot.
  struct Site {
    std::string_view name;  // Of the module whose output it is.
    size_t segment = 0;
    DType value_type = DType::kF32;
    DType gradient_type = DType::kF32;  // The narrowest that it was stored in.
  };

  static constexpr int64_t kSitesPerSegment = 64;  // At most, on average.

  // The table's entry for gradients as they are converted for the sum over ranks.
  static constexpr int64_t kWire = 0;
  // The table's entry that all FP16 weight gradients share.
  static constexpr int64_t kWeightGradients = 1;
  // Returns the table's entry for the activation at `site`.
  static constexpr int64_t ValueAt(int64_t site) { return 2 + 2 * site; }
  // Returns the table's entry for the gradient of the activation at `site`.
  static constexpr int64_t GradientAt(int64_t site) { return 3 + 2 * site; }
  // Returns the number of entries that a model of `segments` segments needs.
  static constexpr int64_t TableSizeFor(int64_t segments) {
    return ValueAt(kSitesPerSegment * segments);
  }

  // Forgets all sites and starts to `watch`. `table` is `size` zeroed entries in device memory,
  // which the caller owns; null turns every monitor off.
  void Begin(Watch watch = Watch::kNothing, kernels::TensorStats* table = nullptr,
             int64_t size = 0);
  // Assigns the sites declared from now on to `segment`.
  void EnterSegment(size_t segment) { segment_ = segment; }
  // Adds the site of `slot`, unless an earlier micro-batch has. `name` must outlive the site.
  void Declare(Slot slot, std::string_view name, DType dtype);

  // Returns the monitor for the activation in `slot`.
  kernels::TensorMonitor OnValue(Slot slot) const;
  // Returns the monitor for the gradient of `slot`, and notes that it is to be stored as `dtype`.
  kernels::TensorMonitor OnGradient(Slot slot, DType dtype);
  // Returns the monitor for a weight gradient stored as `dtype`. Only FP16 ones are watched.
  kernels::TensorMonitor OnWeightGradient(DType dtype) const;
  // Returns the monitor for the gradient as it is converted for the sum over ranks.
  kernels::TensorMonitor OnWire() const { return At(kWire, table_ != nullptr); }

  Watch watch() const { return watch_; }
  // Returns the declared sites, indexed by slot.
  const std::vector<Site>& sites() const { return sites_; }

 private:
  bool WatchesGradient(DType dtype) const;
  kernels::TensorMonitor At(int64_t place, bool wanted) const;

  Watch watch_ = Watch::kNothing;
  kernels::TensorStats* table_ = nullptr;
  int64_t size_ = 0;
  size_t segment_ = 0;
  std::vector<Site> sites_;
};

}  // namespace halfstep
