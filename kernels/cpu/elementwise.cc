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

struct ValueAndSlope {
  Vector value;
  Vector slope;
};

// The compiler drops what the caller does not use.
template <Nonlinearity kFunction>
HWY_INLINE ValueAndSlope Evaluate(Vector x) {
  const Vector one = Splat(1);
  if constexpr (kFunction == Nonlinearity::kRelu) {
    const Mask off = hn::Le(x, Splat(0));
    return {hn::IfThenZeroElse(off, x), hn::IfThenZeroElse(off, one)};
  } else if constexpr (kFunction == Nonlinearity::kGeluErf) {
    constexpr float kPeakDensity = std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>;
    const Vector bell = Exp(hn::Mul(hn::Mul(x, x), Splat(-0.5F)));
    const Vector gate = NormalDistribution(x, bell);
    return {hn::Mul(x, gate), hn::MulAdd(hn::Mul(x, bell), Splat(kPeakDensity), gate)};
  } else {
    // Both are x sigmoid(linear x + cubic x^3), since (1 + tanh u) / 2 is sigmoid(2u).
    constexpr bool kGelu = kFunction == Nonlinearity::kGeluTanh;
    constexpr float kLinear =
        kGelu ? 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float> : 1;
    constexpr float kCubic = kGelu ? kLinear * 0.044715F : 0;
    const Vector square = hn::Mul(x, x);
    const Vector gate = Sigmoid(hn::Mul(x, Polynomial(square, kCubic, kLinear)));
    const Vector value = hn::Mul(x, gate);
    const Vector inner_slope = Polynomial(square, 3 * kCubic, kLinear);
    return {value, hn::MulAdd(hn::Mul(value, hn::Sub(one, gate)), inner_slope, gate)};
  }
}

template <Nonlinearity kFunction, typename R>
void ActivateRow(const kernels::Activation& args, int64_t row) {
  const R in(args.in, row);
  const R factor(args.factor, row);
  const R out(args.out, row);
  for (int64_t c = 0, end = args.in.columns; c < end; c += kLanes) {
    const Vector value = Evaluate<kFunction>(in.Load(c)).value;
    out.Store(c, factor ? hn::Mul(value, factor.Load(c)) : value);
  }
}

template <Nonlinearity kFunction, typename R>
void ActivateRow(const kernels::ActivationBackward& args, int64_t row) {
  const R in(args.in, row);
  const R factor(args.factor, row);
  const R incoming(args.out_gradient, row);
  const R addend(args.addend, row);
  const R out(args.in_gradient, row);
  const R factor_out(args.factor_gradient, row);
  Meter meter(args.gauge);
  Meter factor_meter(args.factor_gauge);
  for (int64_t c = 0, end = args.in.columns; c < end; c += kLanes) {
    const auto [value, slope] = Evaluate<kFunction>(in.Load(c));
    Vector gradient = incoming.Load(c);
    if (factor) {
      const Vector of_factor = hn::Mul(gradient, value);
      gradient = hn::Mul(gradient, factor.Load(c));
      factor_meter.Store(factor_out, c, of_factor);
    }
    meter.Store(out, c, addend.AddTo(c, hn::Mul(gradient, slope)));
  }
}

template <typename Args, typename... Tensors>
void Activate(const Args& args, ThreadPool& pool, const Tensors&... others) {
  const auto run = [&]<typename R>() HWY_ATTR {
    ForEachRow(args.in, pool, [&](int64_t row) HWY_ATTR {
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
  Activate(args, pool, args.out);
}

void RunActivationBackward(const kernels::ActivationBackward& args, ThreadPool& pool) {
  Activate(args, pool, args.out_gradient, args.addend, args.in_gradient, args.factor_gradient);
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
    Meter meter(args.gauge);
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
    Meter meter(args.gauge);
    for (int64_t c = 0, end = args.x.columns; c < end; c += kLanes) {
      const Vector scaled = hn::Mul(alpha, x.Load(c));
      meter.Store(out, c, y ? hn::MulAdd(beta, y.Load(c), scaled) : scaled);
    }
  });
}

void RunMeasure(const kernels::Measure& args, ThreadPool& pool) {
  ForEachRow(args.in, pool, [&](int64_t row) HWY_ATTR {
    const Row in(args.in, row);
    Meter meter(args.gauge);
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
