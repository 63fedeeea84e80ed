#include "tests/kernels/checks.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "tests/kernels/oracle.h"

namespace halfstep::testing {
namespace {

using kernels::Nonlinearity;

}  // namespace

void CheckMatmul(Rig& rig, int64_t m, int64_t n, int64_t k) {
  for (const int form : {0, 1, 2, 3}) {
    SCOPED_TRACE(form);
    kernels::Matmul args{.transpose_a = form >= 2, .transpose_b = form % 2 == 1};
    args.a = args.transpose_a ? rig.Normal(k, m) : rig.Normal(m, k);
    args.b = args.transpose_b ? rig.Normal(n, k) : rig.Normal(k, n);
    args.out = rig.Output(m, n);
    if (form == 0) args.bias = rig.Normal(1, n);
    if (form <= 1) args.addend = rig.Normal(m, n);
    if (form == 2) args.addend = args.out = rig.Normal(kF32, m, n);  // A weight gradient.
    const Matrix product =
        oracle::Product(args.transpose_a ? oracle::Transposed(rig.Get(args.a)) : rig.Get(args.a),
                        args.transpose_b ? oracle::Transposed(rig.Get(args.b)) : rig.Get(args.b));
    const Matrix unbiased = oracle::Sum(product, rig.Get(args.addend));
    const Matrix expected = oracle::Sum(unbiased, rig.Get(args.bias));
    args.monitor = rig.NewMonitor();
    args.monitor.counts = form != 1 && n % 2 == 1;
    Backend& backend = rig.device().backend();
    const Array packed =
        rig.device().Allocate(kF32, 1, backend.PackedBytes(args.b, args.transpose_b) / 4);
    if (packed.columns > 0 && (form + m) % 2 == 0) {
      backend.Pack(args.b, args.transpose_b, packed.data);
      args.packed_b = packed.data;
    }
    rig.device().Run(args);
    // A library's pass for the bias reads a rounded product, with or without the addend in it.
    const bool early = rig.device().traits().rounds_products_early;
    const Matrix before_bias(m, n, [&](int64_t r, int64_t c) {
      return std::max(std::abs(product(r, c)), std::abs(unbiased(r, c)));
    });
    rig.Expect(args.out, expected, 2e-5, early && args.bias ? &before_bias : nullptr);
    rig.ExpectPeak(args.monitor, expected,
                   1e-4 + (early && !args.monitor.counts ? RoundingError(args.out.dtype) : 0));
  }
}

void CheckColumnSum(Rig& rig, int64_t rows, int64_t columns) {
  const Tensor in = rig.Normal(rows, columns);
  const Tensor out = rig.Output(kF32, 1, columns);
  const Matrix sums = oracle::ColumnSums(rig.Get(in));
  rig.device().Run(kernels::ColumnSum{.in = in, .out = out});
  rig.Expect(out, sums);
  rig.device().Run(kernels::ColumnSum{.in = in, .out = out, .accumulate = true});
  rig.Expect(out, oracle::Sum(sums, sums));
}

void CheckEmbedding(Rig& rig, int64_t rows, int64_t columns) {
  constexpr int64_t kEntries = 7;
  const std::vector<int32_t> picks = rig.Draw<int32_t>(rows, kEntries);
  const Matrix one_hot(rows, kEntries,
                       [&](int64_t r, int64_t entry) { return picks[r] == entry ? 1 : 0; });
  const Tensor indices = rig.Row(DType::kI32, picks);
  const Tensor table = rig.Normal(kEntries, columns);
  const Tensor values = rig.Normal(rows, columns);
  for (const Tensor& addend : {Tensor{}, values}) {
    const Tensor out = rig.Output(rows, columns);
    rig.device().Run(
        kernels::Gather{.table = table, .indices = indices, .addend = addend, .out = out});
    rig.Expect(out, oracle::Sum(oracle::Product(one_hot, rig.Get(table)), rig.Get(addend)));
  }
  const Tensor sums = rig.Normal(kF32, kEntries, columns);
  const Matrix expected =
      oracle::Sum(oracle::Product(oracle::Transposed(one_hot), rig.Get(values)), rig.Get(sums));
  rig.device().Run(kernels::ScatterAdd{.in = values, .indices = indices, .table = sums});
  rig.Expect(sums, expected);
}

void CheckNorm(Rig& rig, int64_t rows, int64_t columns, bool centers) {
  const kernels::Norm forward{.in = rig.Normal(rows, columns, 2, 5),
                              .weight = rig.Normal(1, columns),
                              .bias = centers ? rig.Normal(1, columns) : Tensor{},
                              .epsilon = 0.01F,
                              .centers = centers,
                              .out = rig.Output(rows, columns),
                              .statistics = rig.Output(kF32, rows, 2)};
  rig.device().Run(forward);
  const Matrix in = rig.Get(forward.in);
  const Matrix weight = rig.Get(forward.weight);
  const auto times = [&](const Matrix& a, const Matrix& b) {
    return Matrix(rows, columns, [&](int64_t r, int64_t c) { return a(r, c) * b.OrZero(r, c); });
  };
  Matrix statistics;
  const Matrix unit = oracle::Standardized(in, forward.epsilon, centers, statistics);
  rig.Expect(forward.out, oracle::Sum(times(unit, weight), rig.Get(forward.bias)));
  rig.Expect(forward.statistics, statistics);

  kernels::NormBackward backward{.in = forward.in,
                                 .weight = forward.weight,
                                 .centers = centers,
                                 .statistics = forward.statistics,
                                 .out_gradient = rig.Normal(rows, columns),
                                 .in_gradient = rig.Output(rows, columns),
                                 .weight_gradient = rig.Output(kF32, 1, columns),
                                 .bias_gradient = rig.Output(kF32, 1, columns)};
  const Matrix incoming = rig.Get(backward.out_gradient);
  const Matrix in_gradient =
      oracle::StandardizedBackward(in, forward.epsilon, centers, times(incoming, weight));
  Matrix weight_gradient;
  Matrix bias_gradient;
  for (const Tensor& addend : {Tensor{}, rig.Normal(rows, columns)}) {
    backward.addend = addend;
    backward.monitor = rig.NewMonitor();
    backward.incoming_monitor = rig.NewPeakMonitor();
    if (addend) backward.addend_sums = rig.Normal(kF32, 1, columns);
    backward.accumulate_addend_sums = centers;
    const Matrix earlier = centers ? rig.Get(backward.addend_sums) : Matrix();
    rig.device().Run(backward);
    rig.ExpectPeak(backward.incoming_monitor, incoming, 0);
    if (addend)
      rig.Expect(backward.addend_sums, oracle::Sum(oracle::ColumnSums(rig.Get(addend)), earlier));
    rig.ExpectPeak(backward.monitor, oracle::Sum(in_gradient, rig.Get(addend)));
    rig.Expect(backward.in_gradient, oracle::Sum(in_gradient, rig.Get(addend)));
    rig.Expect(
        backward.weight_gradient,
        weight_gradient = oracle::Sum(oracle::ColumnSums(times(incoming, unit)), weight_gradient));
    rig.Expect(backward.bias_gradient,
               bias_gradient = oracle::Sum(oracle::ColumnSums(incoming), bias_gradient));
    backward.accumulate = true;
  }
  // As for frozen parameters.
  backward.weight_gradient = {};
  if (!centers) backward.bias_gradient = {};
  backward.addend = backward.addend_sums = {};
  rig.device().Run(backward);
  rig.Expect(backward.in_gradient, in_gradient);
  if (centers)
    rig.Expect(backward.bias_gradient, oracle::Sum(oracle::ColumnSums(incoming), bias_gradient));
}

void CheckActivations(Rig& rig, int64_t rows, int64_t columns) {
  const Tensor in = rig.Normal(rows, columns, 3);
  const Tensor incoming = rig.Normal(rows, columns);
  const Matrix x = rig.Get(in);
  const Matrix dy = rig.Get(incoming);
  for (const Nonlinearity function : {Nonlinearity::kGeluTanh, Nonlinearity::kGeluErf,
                                      Nonlinearity::kRelu, Nonlinearity::kSilu}) {
    SCOPED_TRACE(static_cast<int>(function));
    const Tensor out = rig.Output(rows, columns);
    rig.device().Run(kernels::Activation{.function = function, .in = in, .out = out});
    rig.Expect(out, {rows, columns,
                     [&](int64_t r, int64_t c) { return oracle::Activate(function, x(r, c)); }});
    const Tensor addend = function == Nonlinearity::kSilu ? in : Tensor{};
    const kernels::TensorMonitor monitor = rig.NewMonitor();
    constexpr int64_t kRowsPerSum = kernels::ActivationBackward::kRowsPerSum;
    const kernels::ActivationBackward args{
        .function = function,
        .in = in,
        .out_gradient = incoming,
        .addend = addend,
        .in_gradient = out,
        .monitor = monitor,
        .incoming_monitor = rig.NewPeakMonitor(),
        .partial_sums = rig.Output(kF32, CeilDiv(rows, kRowsPerSum), columns)};
    rig.device().Run(args);
    rig.ExpectPeak(args.incoming_monitor, dy, 0);
    for (int64_t i = 0; i < args.partial_sums.rows; ++i) {
      const Range summed{i * kRowsPerSum, std::min(rows, (i + 1) * kRowsPerSum)};
      rig.Expect(args.partial_sums.Rows({i, i + 1}), oracle::ColumnSums(rig.Get(out.Rows(summed))));
    }
    const Matrix gradient(rows, columns, [&](int64_t r, int64_t c) {
      return dy(r, c) * oracle::Slope(function, x(r, c));
    });
    rig.Expect(out, oracle::Sum(gradient, rig.Get(addend)));
    rig.ExpectPeak(monitor, oracle::Sum(gradient, rig.Get(addend)));
  }
}

void CheckGatedActivation(Rig& rig, int64_t rows, int64_t columns) {
  constexpr Nonlinearity kFunction = Nonlinearity::kSilu;
  const kernels::ActivationBackward args{.function = kFunction,
                                         .in = rig.Normal(rows, columns, 3),
                                         .factor = rig.Normal(rows, columns),
                                         .out_gradient = rig.Normal(rows, columns),
                                         .in_gradient = rig.Output(rows, columns),
                                         .monitor = rig.NewMonitor(),
                                         .factor_gradient = rig.Output(rows, columns),
                                         .factor_monitor = rig.NewMonitor()};
  const Tensor out = rig.Output(rows, columns);
  rig.device().Run(kernels::Activation{kFunction, args.in, args.factor, out});
  rig.device().Run(args);
  const Matrix x = rig.Get(args.in);
  const Matrix factor = rig.Get(args.factor);
  const Matrix dy = rig.Get(args.out_gradient);
  const auto activated_times = [&](const Matrix& other) {
    return Matrix(rows, columns, [&](int64_t r, int64_t c) {
      return oracle::Activate(kFunction, x(r, c)) * other(r, c);
    });
  };
  rig.Expect(out, activated_times(factor));
  rig.Expect(args.factor_gradient, activated_times(dy));
  rig.ExpectPeak(args.factor_monitor, activated_times(dy));
  rig.Expect(args.in_gradient, {rows, columns, [&](int64_t r, int64_t c) {
                                  return dy(r, c) * factor(r, c) *
                                         oracle::Slope(kFunction, x(r, c));
                                }});
}

void CheckRotary(Rig& rig, const RotaryShape& shape) {
  constexpr int64_t kRows = 7;
  constexpr int64_t kPositions = 5;
  const int64_t size = shape.head_size;
  const int64_t pairs = shape.pairs;
  const std::vector<int32_t> positions = rig.Draw<int32_t>(kRows, kPositions);
  kernels::Rotary args{.packed = rig.Normal(kRows, shape.heads * shape.stride),
                       .spread = rig.Output(kRows, shape.heads * size),
                       .head_size = size,
                       .stride = shape.stride};
  if (shape.in_place) args.spread = args.packed;
  if (pairs > 0) args.angles = rig.Normal(kF32, kPositions, 2 * pairs);
  if (pairs > 0) args.positions = rig.Row(DType::kI32, positions);
  const Matrix angles = rig.Get(args.angles);
  // The map is linear. This is its matrix for one row, from `packed` to `spread`.
  const auto map_of = [&](int64_t row) {
    return Matrix(args.packed.columns, args.spread.columns,
                  [&](int64_t from, int64_t to) -> double {
                    const int64_t i = from % shape.stride;
                    const int64_t j = to % size;
                    if (from / shape.stride != to / size || i >= size) return 0;
                    if (i >= 2 * pairs || j >= 2 * pairs) return i == j ? 1 : 0;
                    if (i == j) return angles(positions[row], i % pairs);
                    return std::abs(i - j) != pairs
                               ? 0
                               : angles(positions[row], pairs + i % pairs) * (i < j ? 1 : -1);
                  });
  };
  const auto row_of = [](const Matrix& matrix, int64_t row) {
    return Matrix(1, matrix.columns, [&](int64_t, int64_t c) { return matrix(row, c); });
  };
  const Matrix input = rig.Get(args.packed);
  rig.device().Run(args);
  for (int64_t row = 0; row < kRows; ++row) {
    rig.Expect(args.spread.Rows({row, row + 1}), oracle::Product(row_of(input, row), map_of(row)));
  }

  args.backward = true;
  args.spread = rig.Normal(kRows, args.spread.columns);
  if (shape.in_place) args.packed = args.spread;
  args.monitor = rig.NewMonitor();
  const Matrix incoming = rig.Get(args.spread);
  Matrix expected = rig.Get(args.packed);
  Matrix written;
  rig.device().Run(args);
  for (int64_t row = 0; row < kRows; ++row) {
    const Matrix gradient = oracle::Product(row_of(incoming, row), oracle::Transposed(map_of(row)));
    for (int64_t c = 0; c < expected.columns; ++c) {
      if (c % shape.stride < size) written.values.push_back(expected(row, c) = gradient(0, c));
    }
  }
  rig.Expect(args.packed, expected);
  rig.ExpectPeak(args.monitor, written);
}

void CheckDropoutAdd(Rig& rig, int64_t rows, int64_t columns) {
  const std::vector<uint64_t> keys = rig.Draw<uint64_t>(rows, UINT64_MAX);
  const Tensor in = rig.Normal(rows, columns);
  const Matrix x = rig.Get(in);
  for (const float probability : {0.0F, 0.3F}) {
    const kernels::DropoutAdd args{
        .in = in,
        .dropout = {probability, 11, probability > 0 ? rig.Row(DType::kI64, keys) : Tensor{}},
        .addend = rows % 2 == 1 ? rig.Normal(rows, columns) : Tensor{},
        .out = rig.Output(rows, columns),
        .monitor = rig.NewMonitor()};
    rig.device().Run(args);
    const Matrix kept(rows, columns, [&](int64_t r, int64_t c) {
      return x(r, c) * oracle::DropoutFactor(args.dropout, keys[r], 0, c);
    });
    rig.Expect(args.out, oracle::Sum(kept, rig.Get(args.addend)));
    rig.ExpectPeak(args.monitor, oracle::Sum(kept, rig.Get(args.addend)));
  }
}

void CheckCrossEntropy(Rig& rig, int64_t rows, int64_t columns, float smoothing) {
  std::vector<int32_t> targets = rig.Draw<int32_t>(rows, columns);
  Matrix scores = rig.Get(rig.Normal(rows, columns, 3, 100));
  // Rows take turns: any target, the largest logit, ignored, and the second of two largest.
  for (int64_t r = 1; r < rows; r += 2) scores(r, targets[r]) = 120;
  for (int64_t r = 3; r < rows; r += 4) scores(r, 0) = 120;
  for (int64_t r = 2; r < rows; r += 4) targets[r] = kernels::kIgnoredTarget;
  const Matrix probabilities = oracle::Softmax(scores);
  const Matrix wanted(rows, columns, [&](int64_t r, int64_t c) {
    return (c == targets[r] ? 1.0 - smoothing : 0) + smoothing / static_cast<double>(columns);
  });
  const Matrix results(rows, 2, [&](int64_t r, int64_t c) -> double {
    const auto row = std::span(scores.values).subspan(r * columns, columns);
    if (targets[r] < 0) return 0;
    if (c == 1) return std::ranges::max_element(row) - row.begin() == targets[r] ? 1 : 0;
    double loss = 0;
    for (int64_t i = 0; i < columns; ++i) loss -= wanted(r, i) * std::log(probabilities(r, i));
    return loss;
  });
  kernels::CrossEntropy args{.logits = rig.Put(kF32, scores),
                             .targets = rig.Row(DType::kI32, targets),
                             .gradient_scale = 64,
                             .monitor = rig.NewMonitor(),
                             .smoothing = smoothing};
  for (const Tensor& gradient : {Tensor{}, rig.Output(rows, columns)}) {
    args.results = rig.Output(kF32, rows, 2);
    args.gradient = gradient;
    rig.device().Run(args);
    rig.Expect(args.results, results);
  }
  const Matrix gradient(rows, columns, [&](int64_t r, int64_t c) {
    return targets[r] < 0 ? 0 : 64 * (probabilities(r, c) - wanted(r, c));
  });
  rig.Expect(args.gradient, gradient);
  rig.ExpectPeak(args.monitor, gradient);
}

void CheckAxpby(Rig& rig, int64_t rows, int64_t columns) {
  const Tensor x = rig.Normal(kF32, rows, columns);
  const Tensor out = rig.Output(rows, columns);
  const Matrix values = rig.Get(x);
  const kernels::TensorMonitor stored = rig.NewMonitor();
  rig.device().Run(kernels::Axpby{.x = x, .out = out, .monitor = stored});
  rig.Expect(out, values, 0);
  rig.ExpectPeak(stored, values, 0);
  EXPECT_EQ(rig.Read(stored).nonzero, rows * columns);
  const Matrix rounded = rig.Get(out);
  const kernels::TensorMonitor measured = rig.NewMonitor();
  rig.device().Run(kernels::Measure{out, measured});
  rig.ExpectPeak(measured, rounded, 0);
  rig.device().Run(kernels::Axpby{.alpha = 3, .x = x, .beta = -0.5F, .y = out, .out = out});
  rig.Expect(out, {rows, columns,
                   [&](int64_t r, int64_t c) { return 3 * values(r, c) - rounded(r, c) / 2; }});
}

}  // namespace halfstep::testing
