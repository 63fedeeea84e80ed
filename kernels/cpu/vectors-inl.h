// Vectors of FP32, and rows of any float type that load into them and store from them.
//
// Highway includes this once for each instruction set, so the guard toggles.
#if defined(HALFSTEP_KERNELS_CPU_VECTORS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFSTEP_KERNELS_CPU_VECTORS_INL_H_
#undef HALFSTEP_KERNELS_CPU_VECTORS_INL_H_
#else
#define HALFSTEP_KERNELS_CPU_VECTORS_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "common/float16.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kFloats;
inline constexpr hn::ScalableTag<uint32_t> kWords;
inline constexpr hn::ScalableTag<int32_t> kIntegers;
inline constexpr hn::Rebind<uint16_t, hn::ScalableTag<float>> kHalfWords;
inline constexpr int64_t kLanes = hn::MaxLanes(kFloats);
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Vector = hn::Vec<hn::ScalableTag<float>>;
using Words = hn::Vec<hn::ScalableTag<uint32_t>>;
using HalfWords = hn::Vec<hn::Rebind<uint16_t, hn::ScalableTag<float>>>;
using Mask = hn::Mask<hn::ScalableTag<float>>;

HWY_INLINE Vector Splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Vector Load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void Store(Vector vector, float* to) { hn::StoreU(vector, kFloats, to); }
HWY_INLINE float SumOf(Vector vector) { return hn::GetLane(hn::SumOfLanes(kFloats, vector)); }
// Returns row + stride, in a way that the optimiser cannot follow. In an unrolled loop it would
// compute every row's offset ahead of time, and keep those in vector registers or on the stack.
template <typename T>
HWY_INLINE T* NextRow(T* row, int64_t stride) {
  row += stride;
  asm("" : "+r"(row));
  return row;
}
// Returns a vector whose lane i is the sum of the lanes of vectors[i]. It overwrites `vectors`.
HWY_INLINE Vector SumsOf(Vector (&vectors)[kLanes]) {
#if HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (int64_t count = kLanes / 2; count > 0; count /= 2) {
    for (int64_t i = 0; i < count; ++i) {
      vectors[i] = hn::Add(hn::ConcatEven(kFloats, vectors[2 * i + 1], vectors[2 * i]),
                           hn::ConcatOdd(kFloats, vectors[2 * i + 1], vectors[2 * i]));
    }
  }
#endif
  return vectors[0];
}
HWY_INLINE float MaxOf(Vector vector) { return hn::GetLane(hn::MaxOfLanes(kFloats, vector)); }
HWY_INLINE Mask FirstLanes(int64_t count) {
  return hn::FirstN(kFloats, std::clamp<int64_t>(count, 0, kLanes));
}

enum class Use : uint8_t { kRead, kWrite };

// Asks for a cache line. For a write it also takes the line from other cores that have read it,
// which a store would otherwise wait for.
template <Use kUse>
HWY_INLINE void Prefetch(const std::byte* line) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  // The builtin gives this instruction only to a target that is built for it.
  if constexpr (kUse == Use::kWrite) {
    asm volatile("prefetchw (%0)" : : "r"(line));
    return;
  }
#endif
  __builtin_prefetch(line, kUse == Use::kWrite ? 1 : 0, 2);
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
inline constexpr hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> kHalves;
HWY_INLINE Vector FromF16(HalfWords bits) {
  return hn::PromoteTo(kFloats, hn::BitCast(kHalves, bits));
}
HWY_INLINE HalfWords ToF16(Vector vector) {
  return hn::BitCast(kHalfWords, hn::DemoteTo(kHalves, vector));
}
#else
// Highway's emulation truncates and has no infinities, which would hide every overflow.
HWY_INLINE Vector FromF16(HalfWords bits) {
  std::array<uint16_t, kLanes> in{};
  std::array<float, kLanes> out{};
  hn::StoreU(bits, kHalfWords, in.data());
  for (int64_t i = 0; i < kLanes; ++i) out[i] = FloatFromF16(in[i]);
  return Load(out.data());
}
HWY_INLINE HalfWords ToF16(Vector vector) {
  std::array<float, kLanes> in{};
  std::array<uint16_t, kLanes> out{};
  Store(vector, in.data());
  for (int64_t i = 0; i < kLanes; ++i) out[i] = F16FromFloat(in[i]);
  return hn::LoadU(kHalfWords, out.data());
}
#endif

HWY_INLINE Vector FromBF16(HalfWords bits) {
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(kWords, bits)));
}

// Returns words whose upper halves are the values of `vector` in BF16, unless they are NaNs.
HWY_INLINE Words RoundToUpperHalf(Vector vector) {
  const Words bits = hn::BitCast(kWords, vector);
  const Words odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1));
  return hn::Add(hn::Add(bits, odd), hn::Set(kWords, 0x7fff));
}

HWY_INLINE HalfWords UpperHalves(Words words) {
  return hn::TruncateTo(kHalfWords, hn::ShiftRight<16>(words));
}

HWY_INLINE HalfWords ToBF16(Vector vector) {
  return UpperHalves(hn::IfThenElse(hn::RebindMask(kWords, hn::IsNaN(vector)),
                                    hn::Set(kWords, 0x7fc00000), RoundToUpperHalf(vector)));
}

// The values that a store to `dtype` and a load from it would give.
HWY_INLINE Vector RoundTo(DType dtype, Vector vector) {
  if (dtype == DType::kF16) return FromF16(ToF16(vector));
  return dtype == DType::kBF16 ? FromBF16(ToBF16(vector)) : vector;
}

HWY_INLINE Vector LoadAs(DType dtype, const std::byte* data, int64_t column) {
  if (dtype == DType::kF32)
    return hn::LoadU(kFloats, reinterpret_cast<const float*>(data) + column);
  const HalfWords bits = hn::LoadU(kHalfWords, reinterpret_cast<const uint16_t*>(data) + column);
  return dtype == DType::kF16 ? FromF16(bits) : FromBF16(bits);
}

HWY_INLINE void StoreAs(DType dtype, Vector vector, std::byte* data, int64_t column) {
  if (dtype == DType::kF32) {
    hn::StoreU(vector, kFloats, reinterpret_cast<float*>(data) + column);
  } else {
    hn::StoreU(dtype == DType::kF16 ? ToF16(vector) : ToBF16(vector), kHalfWords,
               reinterpret_cast<uint16_t*>(data) + column);
  }
}

// One row of a tensor, a vector at a time. The last vector is padded with zeros when loaded and cut
// when stored, so every element takes the same path whatever the width. The type is a run-time
// value, which saves compiling each kernel for each mix of types.
class Row {
 public:
  static constexpr bool kWhole = false;

  Row(const Tensor& tensor, int64_t row)
      : data_(tensor.At(row)), size_(tensor.columns), dtype_(tensor.dtype) {}

  explicit operator bool() const { return data_ != nullptr; }
  int64_t size() const { return size_; }
  DType dtype() const { return dtype_; }

  HWY_INLINE Vector Load(int64_t column) const {
    if (HWY_LIKELY(column + kLanes <= size_)) return LoadAs(dtype_, data_, column);
    return LoadEnd(dtype_, data_, column, size_);
  }

  // vector + this row's, if it is there.
  HWY_INLINE Vector AddTo(int64_t column, Vector vector) const {
    return data_ == nullptr ? vector : hn::Add(vector, Load(column));
  }

  HWY_INLINE void PrepareToStore(int64_t column) const {
    Prefetch<Use::kWrite>(data_ + column * SizeOf(dtype_));
  }
  HWY_INLINE void Store(int64_t column, Vector vector) const {
    if (HWY_LIKELY(column + kLanes <= size_)) {
      StoreAs(dtype_, vector, data_, column);
    } else {
      StoreEnd(dtype_, vector, data_, column, size_);
    }
  }

 private:
  static HWY_INLINE void CopyBytes(const std::byte* from, std::byte* to, int64_t count) {
    // A call to memcpy here would make the loops around it keep their vectors on the stack.
    volatile std::byte* out = to;
    for (int64_t i = 0; i < count; ++i) out[i] = from[i];
  }

  static HWY_INLINE Vector LoadEnd(DType dtype, const std::byte* data, int64_t column,
                                   int64_t size) {
    alignas(Vector) std::array<std::byte, sizeof(Vector)> padded{};
    CopyBytes(data + column * SizeOf(dtype), padded.data(), (size - column) * SizeOf(dtype));
    return LoadAs(dtype, padded.data(), 0);
  }

  static HWY_INLINE void StoreEnd(DType dtype, Vector vector, std::byte* data, int64_t column,
                                  int64_t size) {
    alignas(Vector) std::array<std::byte, sizeof(Vector)> padded{};
    StoreAs(dtype, vector, padded.data(), 0);
    CopyBytes(padded.data(), data + column * SizeOf(dtype), (size - column) * SizeOf(dtype));
  }

  std::byte* data_;
  int64_t size_;
  DType dtype_;
};

// A Row of a known type and of whole vectors, whose loops have no branches.
template <DType kType>
class WholeRow {
 public:
  static constexpr bool kWhole = true;

  WholeRow(const Tensor& tensor, int64_t row)
      : data_(tensor ? tensor.data + row * tensor.stride * SizeOf(kType) : nullptr) {}

  explicit operator bool() const { return data_ != nullptr; }
  DType dtype() const { return kType; }

  HWY_INLINE Vector Load(int64_t column) const { return LoadAs(kType, data_, column); }
  HWY_INLINE Vector AddTo(int64_t column, Vector vector) const {
    return data_ == nullptr ? vector : hn::Add(vector, Load(column));
  }
  HWY_INLINE void PrepareToStore(int64_t column) const {
    Prefetch<Use::kWrite>(data_ + column * SizeOf(kType));
  }
  HWY_INLINE void Store(int64_t column, Vector vector) const {
    StoreAs(kType, vector, data_, column);
  }

 private:
  std::byte* data_;
};

// Calls body<kType>(), where kType is the float type `dtype`.
template <typename Body>
HWY_INLINE void WithType(DType dtype, const Body& body) {
  if (dtype == DType::kF16) return body.template operator()<DType::kF16>();
  if (dtype == DType::kBF16) return body.template operator()<DType::kBF16>();
  body.template operator()<DType::kF32>();
}

// Calls body<R>(), where R is the fastest kind of row that suits `first` and the others that are
// there. They are all as wide. Portable code is not worth compiling four times.
template <typename Body, typename... Others>
HWY_INLINE void WithRows(const Body& body, const Tensor& first, const Others&... others) {
  if constexpr (kLanes >= 8) {
    if (first.columns % kLanes == 0 && ((!others || others.dtype == first.dtype) && ...)) {
      if (first.dtype == DType::kF16) return body.template operator()<WholeRow<DType::kF16>>();
      if (first.dtype == DType::kBF16) return body.template operator()<WholeRow<DType::kBF16>>();
      return body.template operator()<WholeRow<DType::kF32>>();
    }
  }
  body.template operator()<Row>();
}

// Returns the rows in one task of a row-wise kernel. The number depends on the shape alone, so that
// sums over a task's rows do not change with the number of threads.
inline int64_t RowsPerTask(const Tensor& tensor) {
  return std::max<int64_t>(1, 16384 / tensor.columns);
}

// Returns the row of `tensor` that a loop should prefetch while it is at `row`.
template <typename R>
HWY_INLINE R RowAhead(const Tensor& tensor, int64_t row) {
  return R(tensor, std::min(tensor.rows - 1, row + (tensor.columns > 256 ? 1 : 4)));
}

// Calls body(row) for each of so many `rows`. A task takes `step` of them, in rising order.
template <typename Body>
void ForEachRow(int64_t rows, int64_t step, ThreadPool& pool, const Body& body) {
  pool.Run(CeilDiv(rows, step), [&](int64_t task, Scratch& /*scratch*/) HWY_ATTR {
    const int64_t end = std::min(rows, (task + 1) * step);
    for (int64_t row = task * step; row < end; ++row) body(row);
  });
}

// Calls body(row) for every row of `tensor`.
template <typename Body>
void ForEachRow(const Tensor& tensor, ThreadPool& pool, const Body& body) {
  ForEachRow(tensor.rows, RowsPerTask(tensor), pool, body);
}

}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
