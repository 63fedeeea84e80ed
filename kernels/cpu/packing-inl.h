// Copies the operands of a product into the form that a Method reads.
//
// Highway includes this once for each instruction set, so the guard toggles.
#if defined(HALFSTEP_KERNELS_CPU_PACKING_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFSTEP_KERNELS_CPU_PACKING_INL_H_
#undef HALFSTEP_KERNELS_CPU_PACKING_INL_H_
#else
#define HALFSTEP_KERNELS_CPU_PACKING_INL_H_
#endif

#include "kernels/cpu/method.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {

// Where a packed right operand goes. Its columns are cut into panels, each of which has a row of
// `stride` words for each step. By default there is one panel.
struct Panels {
  float* data;
  int64_t stride;
  int64_t panel_columns = int64_t{1} << 40;  // A power of two.
  int64_t panel_stride = 0;
};

// Packs `from`, which is [rows, depth] or else `transposed`, as `rows` rows of a left operand that
// are `stride` words apart. Pads with zeros. Both the rows and their words may be written as far as
// the next multiple of 16.
void PackLeft(const Method& method, const Tensor& from, bool transposed, int64_t rows, float* to,
              int64_t stride);

// Packs `from`, which is [depth, columns] or else `transposed`, as `columns` columns of a right
// operand. Pads with zeros. Both the steps and the columns may be written as far as the next
// multiple of 16.
void PackRight(const Method& method, const Tensor& from, bool transposed, int64_t columns,
               const Panels& to);

// Where FP32 sums go.
struct Destination {
  Destination Part(Range rows, Range columns) const {
    return {to.Rows(rows).Columns(columns), addend.Rows(rows).Columns(columns), monitor};
  }

  Tensor to;
  Tensor addend;                   // Optional, in FP32. It may be `to`.
  kernels::TensorMonitor monitor;  // On `to`.
};

// Multiplies each of the FP32 rows of `from`, `stride` apart, by one of `factors`, and rounds it
// into `destination`. The factors are `factor_stride` apart. It reads whole vectors.
void Narrow(const float* from, int64_t stride, const float* factors, int64_t factor_stride,
            const Destination& destination);

// As Narrow, but the rows of `from` become the columns of `to`. It reads whole squares of vectors.
void NarrowTransposed(const float* from, int64_t stride, const float* factors, const Tensor& to,
                      const kernels::TensorMonitor& monitor);

// Transposes a square of vectors. Each round moves one bit of the column index to the row index.
HWY_INLINE void Transpose([[maybe_unused]] Vector (&square)[kLanes]) {
#if HWY_TARGET == HWY_AVX2
  // Here a shuffle that crosses a vector's halves is slow, so only the last round does.
  Vector mixed[kLanes];
  for (int i = 0; i < kLanes; i += 4) {
    for (int j = 0; j < 2; ++j) {
      const auto interleave = [&](Vector a, Vector b) HWY_ATTR {
        return j == 0 ? hn::InterleaveLower(kFloats, a, b) : hn::InterleaveUpper(kFloats, a, b);
      };
      const Vector even = interleave(square[i], square[i + 2]);
      const Vector odd = interleave(square[i + 1], square[i + 3]);
      mixed[i + 2 * j] = hn::InterleaveLower(kFloats, even, odd);
      mixed[i + 2 * j + 1] = hn::InterleaveUpper(kFloats, even, odd);
    }
  }
  for (int i = 0; i < 4; ++i) {
    square[i] = hn::ConcatLowerLower(kFloats, mixed[i + 4], mixed[i]);
    square[i + 4] = hn::ConcatUpperUpper(kFloats, mixed[i + 4], mixed[i]);
  }
#elif HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (int64_t width = 1; width < kLanes; width *= 2) {
    Vector next[kLanes];
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      next[i] = hn::ConcatEven(kFloats, square[2 * i + 1], square[2 * i]);
      next[i + kLanes / 2] = hn::ConcatOdd(kFloats, square[2 * i + 1], square[2 * i]);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i) square[i] = next[i];
  }
#endif
}

// Returns words whose low halves are the upper halves of `low`, and whose high halves are those of
// `high`. For FP32 values that BF16 can hold, these are pairs of BF16 values.
HWY_INLINE Vector JoinUpperHalves(Words low, Words high) {
  return hn::BitCast(kFloats,
                     hn::OrAnd(hn::ShiftRight<16>(low), high, hn::Set(kWords, 0xffff0000U)));
}

// FP16 values as the exact sums of two BF16 values. The low part is zero only for zero, and has the
// value's sign, so an infinity times anything else is still the infinity that FP32 would give.
struct SplitValues {
  HWY_INLINE explicit SplitValues(Vector values) {
    const Words below = hn::Sub(hn::BitCast(kWords, values), hn::Set(kWords, 1));
    const Vector cut = hn::BitCast(kFloats, hn::And(below, hn::Set(kWords, 0xffff0000U)));
    const Vector upper = hn::IfThenZeroElse(hn::Eq(values, Splat(0)), cut);
    high = hn::BitCast(kWords, upper);
    low = hn::BitCast(kWords, hn::Sub(values, upper));
  }

  HWY_INLINE Vector AsRight() const { return JoinUpperHalves(high, low); }
  // Returns where the value at `depth` starts in a row of a left operand.
  static int64_t PlaceOf(int64_t depth) { return depth + (depth & ~int64_t{15}); }
  // Stores them in a `row` of a left operand, as its values from `depth` on.
  HWY_INLINE void StoreLeft(float* row, int64_t depth) const {
    float* const to = row + PlaceOf(depth);
    Store(JoinUpperHalves(high, high), to);
    Store(JoinUpperHalves(low, low), to + 16);
  }

  Words high;
  Words low;
};

}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
