#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "tests/kernels/checks.h"

namespace halfstep::testing {
namespace {

using kernels::Nonlinearity;

Matrix RowOf(std::vector<double> values) {
  return {1, std::ssize(values), [&](int64_t, int64_t c) { return values[c]; }};
}

}  // namespace

void CheckRangeLimits(Rig& rig) {
  const Tensor half = rig.Output(DType::kF16, 1, 8);
  rig.device().Run(kernels::Axpby{
      .x = rig.Put(kF32, RowOf({65519, 65520, -1e9, NAN, 0x1p-25, 0x1.8p-25, 2049, 2051})),
      .out = half});
  const Matrix rounded = rig.Get(half);
  EXPECT_TRUE(std::isnan(rounded(0, 3)));
  for (const auto& [column, value] : std::vector<std::pair<int, double>>{
           {0, 65504}, {1, INFINITY}, {2, -INFINITY}, {4, 0}, {5, 0x1p-24}, {6, 2048}, {7, 2052}}) {
    EXPECT_EQ(rounded(0, column), value);
  }

  // Products overflow only when they are stored, and not as FP32.
  const Tensor large = rig.Put(DType::kF16, RowOf({300, 300}));
  for (const DType dtype : {DType::kF16, kF32}) {
    const Tensor out = rig.Output(dtype, 1, 1);
    rig.device().Run(kernels::Matmul{.a = large, .b = large, .transpose_b = true, .out = out});
    EXPECT_EQ(rig.Get(out)(0, 0), dtype == kF32 ? 180'000 : INFINITY);
  }

  const Tensor faulty = rig.Put(rig.dtype(), RowOf({NAN, 60000, -60000, 1}));
  const Tensor out = rig.Output(1, 4);
  for (const Nonlinearity function : {Nonlinearity::kGeluTanh, Nonlinearity::kGeluErf,
                                      Nonlinearity::kRelu, Nonlinearity::kSilu}) {
    rig.device().Run(kernels::Activation{.function = function, .in = faulty, .out = out});
    EXPECT_TRUE(std::isnan(rig.Get(out)(0, 0)));
    EXPECT_EQ(rig.Get(out)(0, 1), rig.Get(faulty)(0, 1));
    EXPECT_EQ(rig.Get(out)(0, 2), 0);
  }
  // The squares of these overflow FP32, but SiLU has no need of them.
  const Tensor huge = rig.Put(kF32, RowOf({0x1p100, -0x1p100}));
  const Tensor values = rig.Output(kF32, 1, 2);
  const Tensor slopes = rig.Output(kF32, 1, 2);
  rig.device().Run(kernels::Activation{.function = Nonlinearity::kSilu, .in = huge, .out = values});
  rig.device().Run(kernels::ActivationBackward{.function = Nonlinearity::kSilu,
                                               .in = huge,
                                               .out_gradient = rig.Put(kF32, RowOf({1, 1})),
                                               .in_gradient = slopes});
  EXPECT_EQ(std::pair(rig.Get(values)(0, 0), rig.Get(values)(0, 1)), std::pair(0x1p100, 0.0));
  EXPECT_EQ(std::pair(rig.Get(slopes)(0, 0), rig.Get(slopes)(0, 1)), std::pair(1.0, 0.0));

  for (const double bad : {double{NAN}, double{INFINITY}}) {
    const Tensor results = rig.Output(kF32, 1, 2);
    rig.device().Run(kernels::CrossEntropy{.logits = rig.Put(rig.dtype(), RowOf({1, bad, 2})),
                                           .targets = rig.Row(DType::kI32, std::vector<int32_t>{0}),
                                           .results = results});
    EXPECT_FALSE(std::isfinite(rig.Get(results)(0, 0)));
  }
}

// Scores near 1e10, whose last place alone is more than an exponential can take.
void CheckHugeScores(Rig& rig, int32_t length) {
  constexpr int64_t kSize = 64;
  const kernels::Sequences one{rig.Row(DType::kI32, std::vector<int32_t>{0, length}), length};
  // Each query finds its own key, and no other.
  const Tensor keys = rig.Normal(length, kSize, 12'000);
  const kernels::AttentionBackward args{.forward = {.query = keys,
                                                    .key = keys,
                                                    .value = rig.Normal(length, kSize),
                                                    .query_sequences = one,
                                                    .key_sequences = one,
                                                    .heads = 1,
                                                    .scale = 0.9F,
                                                    .out = rig.Output(length, kSize),
                                                    .log_sum_exp = rig.Output(kF32, length, 1)},
                                        .out_gradient = rig.Normal(length, kSize),
                                        .query_gradient = rig.Output(length, kSize),
                                        .key_gradient = rig.Output(length, kSize),
                                        .value_gradient = rig.Output(length, kSize)};
  rig.device().Run(args.forward);
  rig.device().Run(args);
  rig.Expect(args.forward.out, rig.Get(args.forward.value));
  for (const Tensor& gradient : {args.query_gradient, args.key_gradient, args.value_gradient}) {
    EXPECT_TRUE(std::ranges::all_of(rig.Get(gradient).values,
                                    [](double value) { return std::isfinite(value); }));
  }
}

void CheckMonitors(Rig& rig) {
  // One monitor through several kernels, each of which has news for it.
  const kernels::TensorMonitor monitor = rig.NewMonitor();
  const auto store = [&](DType dtype, const std::vector<double>& values) {
    rig.device().Run(kernels::Axpby{.x = rig.Put(kF32, RowOf(values)),
                                    .out = rig.Output(dtype, 1, std::ssize(values)),
                                    .monitor = monitor});
    return rig.Read(monitor);
  };
  kernels::TensorStats stats = store(DType::kF16, {0, -0.0, 0x1p-25, -0x1p-40, 0x1.1p-25, -3});
  EXPECT_EQ(std::tuple(stats.peak, stats.nonzero, stats.flushed), std::tuple(3, 4, 2));
  stats = store(DType::kBF16, {0x1p-40, 2});
  EXPECT_EQ(std::tuple(stats.peak, stats.nonzero, stats.flushed), std::tuple(3, 6, 2));
  EXPECT_EQ(store(DType::kF16, {1, -1e9}).peak, 1e9F);
  EXPECT_EQ(store(DType::kF16, {-INFINITY, 1}).peak, INFINITY);
  EXPECT_TRUE(std::isnan(store(DType::kF16, {1, NAN}).peak));
  EXPECT_TRUE(std::isnan(store(DType::kF16, {INFINITY}).peak));

  // A product that overflows FP16 in one place and underflows it in another.
  const kernels::Matmul product{.a = rig.Put(DType::kF16, RowOf({0x1p10, 0x1p-14})),
                                .b = rig.Put(DType::kF16, RowOf({0x1p10, 0x1p-14, 0})),
                                .transpose_a = true,
                                .out = rig.Output(DType::kF16, 2, 3),
                                .monitor = rig.NewMonitor()};
  rig.device().Run(product);
  stats = rig.Read(product.monitor);
  EXPECT_EQ(std::tuple(stats.peak, stats.nonzero, stats.flushed), std::tuple(0x1p20F, 4, 1));
}

}  // namespace halfstep::testing
