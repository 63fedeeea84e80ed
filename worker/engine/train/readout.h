#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "kernels/device.h"

namespace halfstep {

// A table of small results that kernels write side by side, so that the host waits for the device
// only once. Each row is two floats. The host's copy keeps its memory from one use to the next.
class Readout {
 public:
  // The rows that one kernels::TensorStats takes.
  static constexpr int64_t kRowsPerStats = kernels::kTensorStatsColumns;

  explicit Readout(Device& device) : device_(device) {}

  // Replaces the table with `rows` rows of zeros.
  void Begin(int64_t rows) {
    Release();
    array_ = device_.Allocate(DType::kF32, rows, 2);
    device_.Zero(array_);
    taken_ = 0;
  }
  // Frees the device's table.
  void Release() { array_ = {}; }
  // Reserves the next `rows` rows, and returns their range.
  Range Take(int64_t rows) {
    HS_CHECK(taken_ + rows <= array_.rows);
    taken_ += rows;
    return {taken_ - rows, taken_};
  }
  // Returns a view of `rows` for a kernel to write.
  Tensor OnDevice(Range rows) const { return array_.Rows(rows); }

  // Waits for the device, and copies the table to the host.
  Status Fetch() {
    floats_.resize(array_.elements());
    return device_.Download(array_, std::as_writable_bytes(std::span(floats_)));
  }

  // Returns `rows` as of the last Fetch. The view is valid until the next Fetch.
  std::span<const float> Floats(Range rows) const {
    return std::span(floats_).subspan(2 * rows.begin, 2 * rows.size());
  }
  // Returns `rows` of the last Fetch as TensorStats. The view is valid until the next call of
  // Stats.
  std::span<const kernels::TensorStats> Stats(Range rows) {
    stats_.resize(rows.size() / kRowsPerStats);
    std::ranges::copy(std::as_bytes(Floats(rows)),
                      std::as_writable_bytes(std::span(stats_)).begin());
    return stats_;
  }

 private:
  Device& device_;
  Array array_;
  int64_t taken_ = 0;
  std::vector<float> floats_;
  std::vector<kernels::TensorStats> stats_;
};

}  // namespace halfstep
