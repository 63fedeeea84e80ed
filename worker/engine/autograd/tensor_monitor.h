#pragma once

#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace halfstep {

// An activation's number. They count up through a forward pass, the same in every micro-batch.
enum class Slot : int32_t {};

// Hands out the gauges of one attempt: one for each activation and one for its gradient, which all
// micro-batches share. A gauge that is not wanted comes back empty.
class Gauges {
 public:
  enum class Watch : uint8_t { kNothing, kFp16Gradients, kEverything };

  struct Site {
    std::string_view name;  // Of the module whose output it is.
    size_t segment = 0;
    DType value_type = DType::kF32;
    DType gradient_type = DType::kF32;  // The narrowest that it was stored in.
  };

  static constexpr int64_t kSitesPerSegment = 64;  // At most, on average.

  // Places in the table of readings.
  static constexpr int64_t kWire = 0;
  static constexpr int64_t kWeightGradients = 1;
  static constexpr int64_t ValueAt(int64_t site) { return 2 + 2 * site; }
  static constexpr int64_t GradientAt(int64_t site) { return 3 + 2 * site; }
  static constexpr int64_t ReadingsFor(int64_t segments) {
    return ValueAt(kSitesPerSegment * segments);
  }

  // `table` is `size` zeroed readings on the device.
  void Begin(Watch watch = Watch::kNothing, kernels::Reading* table = nullptr, int64_t size = 0);
  void EnterSegment(size_t segment) { segment_ = segment; }
  void Declare(Slot slot, std::string_view name, DType dtype);

  kernels::Gauge OnValue(Slot slot) const;
  // `dtype` is what the gradient is about to be stored as.
  kernels::Gauge OnGradient(Slot slot, DType dtype);
  kernels::Gauge OnWeightGradient(DType dtype) const;
  kernels::Gauge OnWire() const { return At(kWire, table_ != nullptr); }

  Watch watch() const { return watch_; }
  // By slot.
  const std::vector<Site>& sites() const { return sites_; }

 private:
  bool WatchesGradient(DType dtype) const;
  kernels::Gauge At(int64_t place, bool wanted) const;

  Watch watch_ = Watch::kNothing;
  kernels::Reading* table_ = nullptr;
  int64_t size_ = 0;
  size_t segment_ = 0;
  std::vector<Site> sites_;
};

}  // namespace halfstep
