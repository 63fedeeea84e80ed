// Feeds a kernels::TensorMonitor.
//
// Highway includes this once for each instruction set, so the guard toggles.
#if defined(HALFSTEP_KERNELS_CPU_METER_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFSTEP_KERNELS_CPU_METER_INL_H_
#undef HALFSTEP_KERNELS_CPU_METER_INL_H_
#else
#define HALFSTEP_KERNELS_CPU_METER_INL_H_
#endif

#include <atomic>
#include <bit>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {

// Tracks the largest magnitude by comparing bits, which puts NaN above infinity.
class Peak {
 public:
  HWY_INLINE Peak() : bits_(hn::Zero(kIntegers)) {}
  HWY_INLINE explicit Peak(Vector vector) : bits_(hn::BitCast(kIntegers, hn::Abs(vector))) {}

  HWY_INLINE void Note(Vector vector) { Note(Peak(vector)); }
  HWY_INLINE void Note(const Peak& other) { bits_ = hn::Max(bits_, other.bits_); }
  HWY_INLINE bool Exceeds(int32_t bits) const {
    return !hn::AllFalse(kIntegers, hn::Gt(bits_, hn::Set(kIntegers, bits)));
  }
  HWY_INLINE int32_t bits() const { return hn::GetLane(hn::MaxOfLanes(kIntegers, bits_)); }
  HWY_INLINE float value() const { return std::bit_cast<float>(bits()); }

 private:
  hn::Vec<hn::ScalableTag<int32_t>> bits_;
};

// One thread's share of a TensorStats, which it adds to the monitor when it is destroyed.
class Meter {
 public:
  HWY_INLINE explicit Meter(const kernels::TensorMonitor& monitor) : monitor_(monitor) {}
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;

  HWY_INLINE ~Meter() {
    if (!monitor_) return;
    const std::atomic_ref peak(monitor_.stats->peak);
    float seen = peak.load(std::memory_order_relaxed);
    while (HWY_UNLIKELY(peak_.Exceeds(std::bit_cast<int32_t>(seen))) &&
           !peak.compare_exchange_weak(seen, peak_.value(), std::memory_order_relaxed)) {
    }
    if (!monitor_.counts) return;
    std::atomic_ref(monitor_.stats->nonzero).fetch_add(nonzero_, std::memory_order_relaxed);
    std::atomic_ref(monitor_.stats->flushed).fetch_add(flushed_, std::memory_order_relaxed);
  }

  HWY_INLINE void NotePeak(Vector vector) { peak_.Note(vector); }
  // Compares the vectors among themselves first, which shortens the chain of dependent steps.
  template <size_t kCount>
  HWY_INLINE void NotePeak(const Vector (&vectors)[kCount]) {
    Peak peak(vectors[0]);
#pragma GCC unroll 8
    for (size_t i = 1; i < kCount; ++i) peak.Note(vectors[i]);
    peak_.Note(peak);
  }

  // Of values that are bound for this place in a row.
  template <typename R>
  HWY_INLINE void Note(const R& row, int64_t column, Vector vector) {
    if (!monitor_) return;
    if constexpr (!R::kWhole) {
      if (HWY_UNLIKELY(column + kLanes > row.size()))
        vector = hn::IfThenElseZero(FirstLanes(row.size() - column), vector);
    }
    peak_.Note(vector);
    if (HWY_LIKELY(!monitor_.counts)) return;
    const Mask nonzero = hn::Not(hn::Eq(vector, Splat(0)));
    nonzero_ += static_cast<int64_t>(hn::CountTrue(kFloats, nonzero));
    if (row.dtype() != DType::kF16) return;
    const Mask tiny = hn::Le(hn::Abs(vector), Splat(kLargestFlushed));
    flushed_ += static_cast<int64_t>(hn::CountTrue(kFloats, hn::And(nonzero, tiny)));
  }

  template <typename R>
  HWY_INLINE void Store(const R& row, int64_t column, Vector vector) {
    Note(row, column, vector);
    row.Store(column, vector);
  }

 private:
  Peak peak_;
  const kernels::TensorMonitor monitor_;
  int64_t nonzero_ = 0;
  int64_t flushed_ = 0;
};

}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
