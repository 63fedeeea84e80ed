// The innermost loop of a matrix product on vector units: a tile whose sums stay in registers.
//
// Highway includes this once for each instruction set, so the guard toggles.
#if defined(HALFSTEP_KERNELS_CPU_TILES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFSTEP_KERNELS_CPU_TILES_INL_H_
#undef HALFSTEP_KERNELS_CPU_TILES_INL_H_
#else
#define HALFSTEP_KERNELS_CPU_TILES_INL_H_
#endif

#include "kernels/cpu/product.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {

// The widest tile whose six rows of sums leave registers for the operands: 32 registers with
// AVX-512, 16 otherwise.
inline constexpr int kTileVectors = kLanes >= 16 ? 4 : 2;
inline constexpr int64_t kTileColumns = kTileVectors * kLanes;

// sum + a b. With kPairs each lane of `a` and of `b` is two BF16 values, and both products are
// added.
template <bool kPairs>
HWY_INLINE Vector AddProduct(Vector a, Vector b, Vector sum) {
  if constexpr (!kPairs) return hn::MulAdd(a, b, sum);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  // The intrinsic would need the whole target to be built for processors that have it.
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
#else
  // Slower than widening, but this is how other processors test the packing of pairs.
  const auto low = [](Vector pairs) HWY_ATTR {
    return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::BitCast(kWords, pairs)));
  };
  const Vector high = hn::BitCast(kFloats, hn::Set(kWords, 0xffff0000U));
  return hn::MulAdd(low(a), low(b), hn::MulAdd(hn::And(a, high), hn::And(b, high), sum));
#endif
}

// Computes kRows by kVectors * kLanes elements of the product, with the sums held in registers.
template <int kRows, int kVectors, bool kPairs = false>
HWY_INLINE void MultiplyTile(const Product& tile) {
  Vector sums[kRows][kVectors];
  for (auto& row : sums) {
    for (Vector& sum : row) sum = Splat(0);
  }
  const float* a = tile.a;
  const float* b = tile.b;
#pragma GCC unroll 4
  for (int64_t k = 0; k < tile.steps; ++k, a += tile.a_step_stride, b += tile.b_stride) {
    Vector right[kVectors];
    for (int v = 0; v < kVectors; ++v) right[v] = Load(b + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Vector left = Splat(a[r * tile.a_row_stride]);
      for (int v = 0; v < kVectors; ++v)
        sums[r][v] = AddProduct<kPairs>(left, right[v], sums[r][v]);
    }
  }
  float* c = tile.c;
  const int64_t c_stride = tile.c_stride;
  const bool accumulate = tile.accumulate;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r, c = NextRow(c, c_stride)) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      float* const to = c + v * kLanes;
      Store(accumulate ? hn::Add(sums[r][v], Load(to)) : sums[r][v], to);
    }
  }
}

}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
