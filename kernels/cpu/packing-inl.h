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

// Rounds the FP32 rows of `from`, `stride` apart, into `to`, and feeds `monitor`. Each row of `to`
// is multiplied by one of `factors`. It reads whole vectors.
void Narrow(const float* from, int64_t stride, const float* factors, const Tensor& to,
            const kernels::TensorMonitor& monitor);

// As Narrow, but the rows of `from` become the columns of `to`. It reads whole squares of vectors.
void NarrowTransposed(const float* from, int64_t stride, const float* factors, const Tensor& to,
                      const kernels::TensorMonitor& monitor);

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
