#include "tests/kernels/rig.h"

#include <algorithm>
#include <cmath>

#include "tests/support/status.h"

namespace halfstep::testing {
namespace {

constexpr int64_t kGuardElements = 128;
constexpr std::byte kGuard{0xff};

double RootMeanSquare(std::span<const double> values) {
  double squares = 0;
  for (const double value : values) squares += std::isfinite(value) ? value * value : 0;
  return std::sqrt(squares / static_cast<double>(values.size()));
}

}  // namespace

double RoundingError(DType dtype) {
  if (dtype == DType::kF16) return 0x1p-11;
  return dtype == DType::kBF16 ? 0x1p-8 : 0x1p-24;
}

Tensor Rig::Put(DType dtype, const Matrix& values) {
  const int64_t stride =
      layout_ == Layout::kDense ? values.columns : RoundUp(values.columns, 8) + 8;
  const Array block = device_.Allocate(dtype, 1, values.rows * stride + 2 * kGuardElements);
  std::vector<std::byte> bytes(block.bytes(), kGuard);
  for (int64_t r = 0; r < values.rows; ++r) {
    for (int64_t c = 0; c < values.columns; ++c) {
      Encode(dtype, values(r, c), &bytes[(kGuardElements + r * stride + c) * SizeOf(dtype)]);
    }
  }
  device_.Upload(bytes, block);
  return guarded_
      .emplace_back(
          Guarded{block, {block.At(0, kGuardElements), dtype, values.rows, values.columns, stride}})
      .tensor;
}

Tensor Rig::Normal(DType dtype, int64_t rows, int64_t columns, double deviation, double mean) {
  std::normal_distribution<double> normal(mean, deviation);
  return Put(dtype, {rows, columns, [&](int64_t, int64_t) { return normal(random_); }});
}

Tensor Rig::Output(DType dtype, int64_t rows, int64_t columns) {
  return Put(dtype, {rows, columns, [](int64_t, int64_t) { return NAN; }});
}

void Rig::Expect(const Tensor& actual, const Matrix& expected, double noise,
                 const Matrix* earlier) {
  const Matrix got = Get(actual);
  ASSERT_EQ(got.rows, expected.rows);
  ASSERT_EQ(got.columns, expected.columns);
  const double subnormal_step = actual.dtype == DType::kF16 ? 0x1p-24 : 0;
  const double overall = RootMeanSquare(expected.values);
  double floor = 0;
  for (size_t i = 0; i < got.values.size(); ++i) {
    if (i % got.columns == 0) {
      const double in_row = RootMeanSquare(std::span(expected.values).subspan(i, got.columns));
      floor = noise * std::max(overall, in_row) + subnormal_step;
    }
    const double want = expected.values[i];
    const double have = got.values[i];
    const double rounded = std::abs(want) + (earlier == nullptr ? 0 : earlier->values[i]);
    const bool agree = std::isfinite(want)
                           ? std::abs(have - want) <= RoundingError(actual.dtype) * rounded + floor
                           : have == want || (std::isnan(have) && std::isnan(want));
    ASSERT_TRUE(agree) << "at (" << i / got.columns << ", " << i % got.columns << "): " << have
                       << ", not " << want;
  }
}

kernels::TensorMonitor Rig::NewMonitor() {
  return {Row(DType::kI64, std::vector<kernels::TensorStats>(1)).RowAs<kernels::TensorStats>(),
          true};
}

kernels::TensorStats Rig::Read(const kernels::TensorMonitor& monitor) {
  kernels::TensorStats stats;
  Must(device_.Download(Tensor::Dense(reinterpret_cast<std::byte*>(monitor.stats), DType::kI64, 1,
                                      kernels::kTensorStatsColumns),
                        std::as_writable_bytes(std::span(&stats, 1))));
  return stats;
}

void Rig::ExpectPeak(const kernels::TensorMonitor& monitor, const Matrix& expected, double noise) {
  double peak = 0;
  for (const double value : expected.values) peak = std::max(peak, std::abs(value));
  const kernels::TensorStats stats = Read(monitor);
  EXPECT_NEAR(stats.peak, peak, noise * peak + 1e-6);
  EXPECT_LE(stats.nonzero, std::ssize(expected.values));
}

std::vector<std::byte> Rig::Finish() {
  std::vector<std::byte> all;
  for (const auto& [block, tensor] : guarded_) {
    std::vector<std::byte> bytes(block.bytes());
    Must(device_.Download(block, bytes));
    all.insert(all.end(), bytes.begin(), bytes.end());
    for (int64_t r = 0; r < tensor.rows; ++r) {
      std::fill_n(&bytes[tensor.At(r) - block.data], tensor.columns * SizeOf(tensor.dtype), kGuard);
    }
    EXPECT_EQ(std::ranges::count(bytes, kGuard), std::ssize(bytes))
        << "a kernel wrote outside a tensor";
  }
  return all;
}

}  // namespace halfstep::testing
