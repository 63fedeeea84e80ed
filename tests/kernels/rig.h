#pragma once

#include <random>
#include <span>
#include <vector>

#include "tests/support/matrix.h"

namespace halfstep::testing {

// The tensors of one kernel case. Each lies between guard bytes that read as NaN, so a kernel that
// reads outside it spoils its result, and one that writes outside it is caught by Finish.
class Rig {
 public:
  enum class Layout : uint8_t {
    kDense,   // Rows end to end, so most are misaligned.
    kPadded,  // Rows aligned to 16 bytes, with guard bytes between them.
  };

  Rig(Device& device, DType dtype, Layout layout)
      : device_(device), dtype_(dtype), layout_(layout) {}

  Device& device() { return device_; }
  // The type under test.
  DType dtype() const { return dtype_; }

  Tensor Put(DType dtype, const Matrix& values);
  Tensor Normal(int64_t rows, int64_t columns, double deviation = 1, double mean = 0) {
    return Normal(dtype_, rows, columns, deviation, mean);
  }
  Tensor Normal(DType dtype, int64_t rows, int64_t columns, double deviation = 1, double mean = 0);
  // Full of NaNs.
  Tensor Output(int64_t rows, int64_t columns) { return Output(dtype_, rows, columns); }
  Tensor Output(DType dtype, int64_t rows, int64_t columns);
  template <typename T>
  Tensor Row(DType dtype, const std::vector<T>& values) {
    return others_.emplace_back(device_.UploadRow(dtype, std::span(values)));
  }
  // Uniform below `limit`.
  template <typename T>
  std::vector<T> Draw(int64_t count, uint64_t limit) {
    std::vector<T> values(count);
    for (T& value : values) value = static_cast<T>(random_() % limit);
    return values;
  }

  Matrix Get(const Tensor& tensor) { return Download(device_, tensor); }

  // Each element must be within one rounding to the tensor's type, plus `noise` times the root mean
  // square of `expected`, or of its row if that is more. The default allows for FP32 arithmetic.
  // `earlier` has the magnitudes of any values that were rounded on the way, each once more.
  void Expect(const Tensor& actual, const Matrix& expected, double noise = 2e-5,
              const Matrix* earlier = nullptr);

  // One that has seen nothing, and keeps counts.
  kernels::TensorMonitor NewMonitor();
  // One that has seen nothing, and keeps no counts.
  kernels::TensorMonitor NewPeakMonitor() { return {.stats = NewMonitor().stats}; }
  kernels::TensorStats Read(const kernels::TensorMonitor& monitor);
  // The monitor must have seen these values before they were rounded, and nothing else.
  void ExpectPeak(const kernels::TensorMonitor& monitor, const Matrix& expected,
                  double noise = 1e-4);

  // Checks the guards, and returns every tensor's bytes.
  std::vector<std::byte> Finish();

 private:
  struct Guarded {
    Array block;
    Tensor tensor;
  };

  Device& device_;
  const DType dtype_;
  const Layout layout_;
  std::mt19937_64 random_{20240229};
  std::vector<Guarded> guarded_;
  std::vector<Array> others_;
};

// The largest relative error of one rounding.
double RoundingError(DType dtype);

}  // namespace halfstep::testing
