// The innermost loop of a matrix product on vector units: a tile whose sums stay in registers.
//
// Highway includes this once for each instruction set, so the guard toggles.
#if defined(HALFSTEP_KERNELS_CPU_TILES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFSTEP_KERNELS_CPU_TILES_INL_H_
#undef HALFSTEP_KERNELS_CPU_TILES_INL_H_
#else
#define HALFSTEP_KERNELS_CPU_TILES_INL_H_
#endif

#include "kernels/cpu/meter-inl.h"
#include "kernels/cpu/product.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {

// The widest tile whose six rows of sums leave registers for the operands: 32 registers with
// AVX-512, 16 otherwise.
inline constexpr int kTileVectors = kLanes >= 16 ? 4 : 2;
inline constexpr int64_t kTileColumns = kTileVectors * kLanes;

// What the words of a tile's right operand hold.
enum class Right : uint8_t {
  kSingles,  // As Format::kFloats.
  kPairs,    // As Format::kPairs.
  kHalves,   // Two FP16 values that are neighbours in a row, as a tensor has them.
};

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

// The sums for kRows by kVectors * kLanes elements of a product. They stay in registers only if
// every loop over them is unrolled.
template <int kRows, int kVectors>
struct TileSums {
  HWY_INLINE TileSums() {
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) at[i / kVectors][i % kVectors] = Splat(0);
  }

  // Adds the product of a column, whose words are `stride` apart, and a row. The `rows` of
  // the tile that get it must be known when compiling.
  template <bool kPairs = false>
  HWY_INLINE void AddOuterProduct(const float* column, int64_t stride,
                                  const Vector (&row)[kVectors], Range rows = {0, kRows}) {
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) {
      if (r < rows.begin || r >= rows.end) continue;
      const Vector left = Splat(column[r * stride]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) at[r][v] = AddProduct<kPairs>(left, row[v], at[r][v]);
    }
  }

  // Adds the first step of `product` to the sums, and takes that step off `product`.
  template <Right kRight>
  HWY_INLINE void TakeStep(Product& product) {
    constexpr DType kType = kRight == Right::kHalves ? DType::kF16 : DType::kF32;
    Vector right[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v)
      right[v] = LoadAs(kType, reinterpret_cast<const std::byte*>(product.b), v * kLanes);
    AddOuterProduct<kRight == Right::kPairs>(product.a, product.a_row_stride, right);
    product.a += product.a_step_stride;
    product.b += product.b_stride;
    --product.steps;
  }

  template <Right kRight>
  HWY_INLINE void TakeSteps(Product product) {
#pragma GCC unroll 4
    while (product.steps > 0) TakeStep<kRight>(product);
  }

  // Adds a tile of kType values, whose rows are `stride` values apart.
  template <DType kType>
  HWY_INLINE void Add(const void* from, int64_t stride) {
    const auto* row = static_cast<const std::byte*>(from);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r, row = NextRow(row, stride * SizeOf(kType))) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        at[r][v] = hn::Add(at[r][v], LoadAs(kType, row, v * kLanes));
    }
  }

  // Adds the sums to the peak of `monitor`, and not to its counts.
  HWY_INLINE void NotePeak(const kernels::TensorMonitor& monitor) const {
    Meter meter({.stats = monitor.stats});
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) meter.NotePeak(at[r]);
  }

  // Rounds the sums into a tile of kType values, whose rows are `stride` values apart.
  template <DType kType>
  HWY_INLINE void Store(void* to, int64_t stride) const {
    auto* row = static_cast<std::byte*>(to);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r, row = NextRow(row, stride * SizeOf(kType))) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) StoreAs(kType, at[r][v], row, v * kLanes);
    }
  }

  Vector at[kRows][kVectors];
};

// Computes kRows by kVectors * kLanes elements of the product.
template <int kRows, int kVectors, Right kRight>
HWY_INLINE void MultiplyTile(const Product& tile) {
  TileSums<kRows, kVectors> sums;
  sums.template TakeSteps<kRight>(tile);
  if (tile.accumulate) sums.template Add<DType::kF32>(tile.c, tile.c_stride);
  sums.template Store<DType::kF32>(tile.c, tile.c_stride);
}

}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
