// Kernels in which each element stands alone.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/elementwise.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come before the other headers.

#include "kernels/cpu/entry_points.h"
#include "kernels/cpu/math-inl.h"
#include "kernels/cpu/meter-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {
namespace {

using kernels::Nonlinearity;

constexpr int64_t kRowsPerSum = kernels::ActivationBackward::kRowsPerSum;

struct ValueAndSlope {
  Vector value;
  Vector slope;
};

// SiLU is x sigmoid(x). GELU's tanh form is x sigmoid(linear x + cubic x^3), since (1 + tanh u) / 2
// is sigmoid(2u).
constexpr float kGeluLinear = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
constexpr float kGeluCubic = kGeluLinear * 0.044715F;

// The exponential that the function is made of.
template <Nonlinearity kFunction>
HWY_INLINE Vector ExponentialOf(Vector x) {
  if constexpr (kFunction == Nonlinearity::kRelu) return x;
  if constexpr (kFunction == Nonlinearity::kSilu) return ExpOfNegative(hn::Neg(hn::Abs(x)));
  const Vector square = hn::Mul(x, x);
  if constexpr (kFunction == Nonlinearity::kGeluErf)
    return ExpOfNegative(hn::Mul(square, Splat(-0.5F)));
  return ExpOfNegative(hn::Mul(hn::Abs(x), Polynomial(square, -kGeluCubic, -kGeluLinear)));
}

// The compiler drops what the caller does not use.
template <Nonlinearity kFunction>
HWY_INLINE ValueAndSlope Evaluate(Vector x, Vector exponential) {
  const Vector one = Splat(1);
  if constexpr (kFunction == Nonlinearity::kRelu) {
    const Mask off = hn::Le(x, Splat(0));
    return {hn::IfThenZeroElse(off, x), hn::IfThenZeroElse(off, one)};
  } else if constexpr (kFunction == Nonlinearity::kGeluErf) {
    constexpr float kPeakDensity = std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>;
    const Vector gate = NormalDistribution(x, exponential);
    return {hn::Mul(x, gate), hn::MulAdd(hn::Mul(x, exponential), Splat(kPeakDensity), gate)};
  } else {
    const Vector gate =
        hn::Div(hn::IfThenElse(hn::Lt(x, Splat(0)), exponential, one), hn::Add(one, exponential));
    const Vector value = hn::Mul(x, gate);
    const Vector inner_slope = kFunction == Nonlinearity::kSilu
                                   ? one
                                   : Polynomial(hn::Mul(x, x), 3 * kGeluCubic, kGeluLinear);
    return {value, hn::MulAdd(hn::Mul(value, hn::Sub(one, gate)), inner_slope, gate)};
  }
}

// Calls body(column, value, slope) along a row. Two short loops run faster than one long one, whose
// chain of dependent steps would let few of its turns overlap.
template <Nonlinearity kFunction, typename R, typename Body>
HWY_INLINE void ForEachValue(const R& in, int64_t columns, const Body& body) {
  constexpr int64_t kRun = 512;
  alignas(Vector) float exponentials[kRun];
  for (int64_t first = 0; first < columns; first += kRun) {
    const int64_t count = std::min(kRun, columns - first);
    for (int64_t i = 0; i < count; i += kLanes)
      Store(ExponentialOf<kFunction>(in.Load(first + i)), exponentials + i);
    for (int64_t i = 0; i < count; i += kLanes) {
      const auto [value, slope] = Evaluate<kFunction>(in.Load(first + i), Load(exponentials + i));
      body(first + i, value, slope);
    }
  }
}

template <Nonlinearity kFunction, typename R>
void ActivateRow(const kernels::Activation& args, int64_t row) {
  const R in(args.in, row);
  const R factor(args.factor, row);
  const R out(args.out, row);
  ForEachValue<kFunction>(in, args.in.columns,
                          [&](int64_t c, Vector value, Vector /*slope*/) HWY_ATTR {
                            out.Store(c, factor ? hn::Mul(value, factor.Load(c)) : value);
                          });
}

template <Nonlinearity kFunction, typename R>
void ActivateRow(const kernels::ActivationBackward& args, int64_t row) {
  const R in(args.in, row);
  const R factor(args.factor, row);
  const R incoming(args.out_gradient, row);
  const R addend(args.addend, row);
  const R out(args.in_gradient, row);
  const R later = RowAhead<R>(args.in_gradient, row);
  const R factor_out(args.factor_gradient, row);
  Meter meter(args.monitor);
  Meter factor_meter(args.factor_monitor);
  ForEachValue<kFunction>(in, args.in.columns, [&](int64_t c, Vector value, Vector slope) HWY_ATTR {
    Vector gradient = incoming.Load(c);
    if (factor) {
      const Vector of_factor = hn::Mul(gradient, value);
      gradient = hn::Mul(gradient, factor.Load(c));
      factor_meter.Store(factor_out, c, of_factor);
    }
    later.PrepareToStore(c);
    meter.Store(out, c, addend.AddTo(c, hn::Mul(gradient, slope)));
  });
  if (!args.partial_sums) return;
  const Row sums(args.partial_sums, row / kRowsPerSum);
  for (int64_t c = 0, end = args.in.columns; c < end; c += kLanes)
    sums.Store(c, row % kRowsPerSum == 0 ? out.Load(c) : sums.AddTo(c, out.Load(c)));
}

template <typename Args, typename... Tensors>
void Activate(const Args& args, int64_t rows_per_task, ThreadPool& pool, const Tensors&... others) {
  const auto run = [&]<typename R>() HWY_ATTR {
    ForEachRow(args.in.rows, rows_per_task, pool, [&](int64_t row) HWY_ATTR {
      switch (args.function) {
        case Nonlinearity::kGeluTanh:
          return ActivateRow<Nonlinearity::kGeluTanh, R>(args, row);
        case Nonlinearity::kGeluErf:
          return ActivateRow<Nonlinearity::kGeluErf, R>(args, row);
        case Nonlinearity::kRelu:
          return ActivateRow<Nonlinearity::kRelu, R>(args, row);
        case Nonlinearity::kSilu:
          return ActivateRow<Nonlinearity::kSilu, R>(args, row);
      }
    });
  };
  WithRows(run, args.in, args.factor, others...);
}

void RunActivation(const kernels::Activation& args, ThreadPool& pool) {
  Activate(args, RowsPerTask(args.in), pool, args.out);
}

void RunActivationBackward(const kernels::ActivationBackward& args, ThreadPool& pool) {
  if (args.incoming_monitor) Run(kernels::Measure{args.out_gradient, args.incoming_monitor}, pool);
  Activate(args, args.partial_sums ? kRowsPerSum : RowsPerTask(args.in), pool, args.out_gradient,
           args.addend, args.in_gradient, args.factor_gradient);
}

void RunDropoutAdd(const kernels::DropoutAdd& args, ThreadPool& pool) {
  ForEachRow(args.in, pool, [&](int64_t row) HWY_ATTR {
    const kernels::Dropout& dropout = args.dropout;
    const uint64_t key =
        dropout.active() ? dropout.RowKey(dropout.token_keys.RowAs<uint64_t>()[row]) : 0;
    const Words low = hn::Set(kWords, static_cast<uint32_t>(key));
    const Words high = hn::Set(kWords, static_cast<uint32_t>(key >> 32));
    const uint32_t threshold = dropout.threshold();
    const float gain = dropout.gain();
    const Row in(args.in, row);
    const Row addend(args.addend, row);
    const Row out(args.out, row);
    Meter meter(args.monitor);
    Words columns = hn::Iota(kWords, 0);
    for (int64_t c = 0, end = args.in.columns; c < end; c += kLanes) {
      const Vector kept = DropoutFactors(low, high, columns, threshold, gain);
      meter.Store(out, c, addend.AddTo(c, hn::Mul(in.Load(c), kept)));
      columns = hn::Add(columns, hn::Set(kWords, kLanes));
    }
  });
}

void RunAxpby(const kernels::Axpby& args, ThreadPool& pool) {
  ForEachRow(args.x, pool, [&](int64_t row) HWY_ATTR {
    const Vector alpha = Splat(args.alpha);
    const Vector beta = Splat(args.beta);
    const Row x(args.x, row);
    const Row y(args.y, row);
    const Row out(args.out, row);
    Meter meter(args.monitor);
    for (int64_t c = 0, end = args.x.columns; c < end; c += kLanes) {
      const Vector scaled = hn::Mul(alpha, x.Load(c));
      meter.Store(out, c, y ? hn::MulAdd(beta, y.Load(c), scaled) : scaled);
    }
  });
}

void RunMeasure(const kernels::Measure& args, ThreadPool& pool) {
  ForEachRow(args.in, pool, [&](int64_t row) HWY_ATTR {
    const Row in(args.in, row);
    Meter meter(args.monitor);
    for (int64_t c = 0, end = args.in.columns; c < end; c += kLanes) meter.Note(in, c, in.Load(c));
  });
}

}  // namespace
}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfstep::cpu {
HS_DISPATCH(Activation)
HS_DISPATCH(ActivationBackward)
HS_DISPATCH(DropoutAdd)
HS_DISPATCH(Axpby)
HS_DISPATCH(Measure)
}  // namespace halfstep::cpu
#endif
