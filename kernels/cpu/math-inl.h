// Functions on vectors. Unlike Highway's own, they pass a NaN on, so that a fault stays visible.
//
// Highway includes this once for each instruction set, so the guard toggles.
#if defined(HALFSTEP_KERNELS_CPU_MATH_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFSTEP_KERNELS_CPU_MATH_INL_H_
#undef HALFSTEP_KERNELS_CPU_MATH_INL_H_
#else
#define HALFSTEP_KERNELS_CPU_MATH_INL_H_
#endif

#include <numbers>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {

// Horner's rule, with the highest power's coefficient first.
template <typename... Rest>
HWY_INLINE Vector Polynomial(Vector x, float highest, Rest... rest) {
  Vector sum = Splat(highest);
  ((sum = hn::MulAdd(sum, x, Splat(rest))), ...);
  return sum;
}

// e^x to a few units in the last place, for x up to 88. Below -87, where it would be subnormal, 0.
HWY_INLINE Vector Exp(Vector x) {
  // x = n ln 2 + r. Adding 1.5 * 2^23 + 127 rounds n, and leaves the exponent field of 2^n in the
  // low bits.
  const Vector shifter = Splat(0x1.8p23F + 127);
  const Vector shifted = hn::MulAdd(x, Splat(std::numbers::log2e_v<float>), shifter);
  const Vector n = hn::Sub(shifted, shifter);
  constexpr float kLn2High = 0x1.62e4p-1F;  // Short, so that n times it is exact.
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  const Vector r = hn::NegMulAdd(n, Splat(kLn2Low), hn::NegMulAdd(n, Splat(kLn2High), x));
  // In two halves, since loops around this wait on its chain of steps and not on their number.
  const Vector square = hn::Mul(r, r);
  const Vector high = hn::MulAdd(square, Splat(1.0F / 720), Polynomial(r, 1.0F / 120, 1.0F / 24));
  const Vector middle = hn::MulAdd(square, high, Polynomial(r, 1.0F / 6, 0.5F));
  const Vector series = hn::MulAdd(square, middle, hn::Add(r, Splat(1)));
  const Vector power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kWords, shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, Splat(-87)), hn::Mul(series, power));
}

// Replaces each x, which is not above 0, with e^x, as in a softmax. That may be off by |x| units in
// the last place more than Exp, which is what rounding x has cost already. The vectors go through
// each step together, since a core cannot look far enough ahead to overlap whole chains of steps.
template <size_t kCount>
HWY_INLINE void ExpOfNegative(Vector (&xs)[kCount]) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  Vector power[kCount];
  Vector fraction[kCount];
  Vector series[kCount];
  for (size_t i = 0; i < kCount; ++i)
    power[i] = hn::Mul(xs[i], Splat(std::numbers::log2e_v<float>));
  for (size_t i = 0; i < kCount; ++i) {
    fraction[i] = Vector{_mm512_reduce_ps(power[i].raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)};
    series[i] = Splat(0.00186713127F);
  }
  // 2^fraction, fitted on [0, 1] to within 2e-7.
#pragma GCC unroll 5
  for (const float coefficient : {0.00901702776F, 0.055799915F, 0.24016445F, 0.693151312F, 1.0F}) {
    for (size_t i = 0; i < kCount; ++i)
      series[i] = hn::MulAdd(series[i], fraction[i], Splat(coefficient));
  }
  for (size_t i = 0; i < kCount; ++i) {
    const Vector least = Splat(-87 * std::numbers::log2e_v<float>);
    const __mmask16 normal = _mm512_cmp_ps_mask(power[i].raw, least.raw, _CMP_NLT_UQ);
    xs[i] = Vector{_mm512_maskz_scalef_ps(normal, series[i].raw, power[i].raw)};
  }
#else
  for (Vector& x : xs) x = Exp(x);
#endif
}

HWY_INLINE Vector ExpOfNegative(Vector x) {
  Vector xs[] = {x};
  ExpOfNegative(xs);
  return xs[0];
}

// The standard normal distribution function, within 1e-7 (Abramowitz and Stegun, 7.1.26).
// `bell` is exp(-x^2 / 2).
HWY_INLINE Vector NormalDistribution(Vector x, Vector bell) {
  const Vector one = Splat(1);
  const Vector t =
      hn::Div(one, hn::MulAdd(hn::Abs(x), Splat(0.3275911F / std::numbers::sqrt2_v<float>), one));
  const Vector series =
      Polynomial(t, 1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F, 0.0F);
  const Vector tail = hn::Mul(hn::Mul(series, bell), Splat(0.5F));
  return hn::IfThenElse(hn::Lt(x, Splat(0)), tail, hn::Sub(one, tail));
}

// ColumnBits, for lanes whose keys have these low and high words.
HWY_INLINE Words RandomBits(Words low, Words high, Words columns) {
  Words x = hn::Add(low, hn::Mul(columns, hn::Set(kWords, kColumnStep)));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), hn::Set(kWords, kColumnMixFirst));
  x = hn::Xor(x, high);
  return hn::Mul(hn::Xor(x, hn::ShiftRight<15>(x)), hn::Set(kWords, kColumnMixSecond));
}

// The factor that dropout applies to each lane: its gain, or 0.
HWY_INLINE Vector DropoutFactors(Words low, Words high, Words columns, uint32_t threshold,
                                 float gain) {
  const Words x = RandomBits(low, high, columns);
  return hn::IfThenZeroElse(hn::RebindMask(kFloats, hn::Lt(x, hn::Set(kWords, threshold))),
                            Splat(gain));
}

}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
