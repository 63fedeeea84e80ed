#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "kernels/device.h"

namespace halfstep {

// Small results that kernels write side by side, so that the host waits for the device only once.
// It is rows of two floats. The host's copy keeps its memory from one use to the next.
class Readout {
 public:
  static constexpr int64_t kRowsPerReading = kernels::kReadingColumns;

  explicit Readout(Device& device) : device_(device) {}

  // Makes room for this many rows of zeros.
  void Begin(int64_t rows) {
    Release();
    array_ = device_.Allocate(DType::kF32, rows, 2);
    device_.Zero(array_);
    taken_ = 0;
  }
  void Release() { array_ = {}; }
  // The next rows.
  Range Take(int64_t rows) {
    HS_CHECK(taken_ + rows <= array_.rows);
    taken_ += rows;
    return {taken_ - rows, taken_};
  }
  Tensor OnDevice(Range rows) const { return array_.Rows(rows); }

  // Waits for the device.
  Status Fetch() {
    floats_.resize(array_.elements());
    return device_.Download(array_, std::as_writable_bytes(std::span(floats_)));
  }

  // These view the last Fetch.
  std::span<const float> Floats(Range rows) const {
    return std::span(floats_).subspan(2 * rows.begin, 2 * rows.size());
  }
  std::span<const kernels::Reading> Readings(Range rows) {
    readings_.resize(rows.size() / kRowsPerReading);
    std::ranges::copy(std::as_bytes(Floats(rows)),
                      std::as_writable_bytes(std::span(readings_)).begin());
    return readings_;
  }

 private:
  Device& device_;
  Array array_;
  int64_t taken_ = 0;
  std::vector<float> floats_;
  std::vector<kernels::Reading> readings_;
};

}  // namespace halfstep
