// The pieces of a matrix product: the register tile, and the copies that feed it FP32.
//
// Highway includes this once for each instruction set, so the guard toggles.
#if defined(HALFSTEP_KERNELS_CPU_TILES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFSTEP_KERNELS_CPU_TILES_INL_H_
#undef HALFSTEP_KERNELS_CPU_TILES_INL_H_
#else
#define HALFSTEP_KERNELS_CPU_TILES_INL_H_
#endif

#include "kernels/cpu/meter-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {

// The widest tile whose six rows of sums leave registers for the operands: 32 registers with
// AVX-512, 16 otherwise.
inline constexpr int kTileVectors = kLanes >= 16 ? 4 : 2;
inline constexpr int64_t kTileColumns = kTileVectors * kLanes;

// c = a b, or c += a b, in FP32. Elements of `a` are read one at a time, so it may have any layout.
struct TileProduct {
  const float* a;
  int64_t a_row_stride;
  int64_t a_depth_stride;
  const float* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  int64_t depth;
  bool accumulate;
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

// Computes kRows by kVectors * kLanes elements of the product, with the sums held in registers.
template <int kRows, int kVectors, bool kPairs = false>
HWY_INLINE void MultiplyTile(const TileProduct& tile) {
  Vector sums[kRows][kVectors];
  for (auto& row : sums) {
    for (Vector& sum : row) sum = Splat(0);
  }
  const float* a = tile.a;
  const float* b = tile.b;
#pragma GCC unroll 4
  for (int64_t k = 0; k < tile.depth; ++k, a += tile.a_depth_stride, b += tile.b_stride) {
    Vector right[kVectors];
    for (int v = 0; v < kVectors; ++v) right[v] = Load(b + v * kLanes);
    for (int r = 0; r < kRows; ++r) {
      const Vector left = Splat(a[r * tile.a_row_stride]);
      for (int v = 0; v < kVectors; ++v)
        sums[r][v] = AddProduct<kPairs>(left, right[v], sums[r][v]);
    }
  }
  float* const c = tile.c;
  const int64_t c_stride = tile.c_stride;
  const bool accumulate = tile.accumulate;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      float* const to = c + r * c_stride + v * kLanes;
      Store(accumulate ? hn::Add(sums[r][v], Load(to)) : sums[r][v], to);
    }
  }
}

// Copies `from` to FP32 rows `stride` apart, and pads it with zeros to `rows` rows and a whole
// number of vectors.
inline void Widen(const Tensor& from, int64_t rows, float* to, int64_t stride) {
  const int64_t columns = from.columns;
  const auto copy = [=]<typename R>() HWY_ATTR {
    for (int64_t r = 0; r < from.rows; ++r) {
      const R row(from, r);
#pragma GCC unroll 4
      for (int64_t c = 0; c < columns; c += kLanes) Store(row.Load(c), to + r * stride + c);
    }
  };
  WithRows(copy, from);
  for (int64_t r = from.rows; r < rows; ++r) {
    for (int64_t c = 0; c < columns; c += kLanes) Store(Splat(0), to + r * stride + c);
  }
}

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

// Writes the transpose of `from` as FP32 rows `stride` apart. Pads `from` with zeros to `rows`
// rows, and then to whole squares.
inline void WidenTransposed(const Tensor& from, int64_t rows, float* to, int64_t stride) {
  const auto copy = [=]<typename R>() HWY_ATTR {
    for (int64_t r = 0; r < rows; r += kLanes) {
      const bool full = r + kLanes <= from.rows;
      for (int64_t c = 0; c < from.columns; c += kLanes) {
        Vector square[kLanes];
        float* const corner = to + c * stride + r;
        if (R::kWhole && HWY_LIKELY(full)) {
#pragma GCC unroll 16
          for (int64_t i = 0; i < kLanes; ++i) square[i] = R(from, r + i).Load(c);
        } else {
          for (int64_t i = 0; i < kLanes; ++i)
            Store(r + i < from.rows ? R(from, r + i).Load(c) : Splat(0), corner + i * stride);
#pragma GCC unroll 16
          for (int64_t i = 0; i < kLanes; ++i) square[i] = Load(corner + i * stride);
        }
        Transpose(square);
#pragma GCC unroll 16
        for (int64_t i = 0; i < kLanes; ++i) Store(square[i], corner + i * stride);
      }
    }
  };
  WithRows(copy, from);
}

// Writes the transpose of `from`, of at most kTileColumns rows, as a tile's FP32 operand.
inline void WidenTransposed(const Tensor& from, float* to) {
  WidenTransposed(from, kTileColumns, to, kTileColumns);
}

// Transposes the FP32 tile `from` back into `to`, in the type of `to`, and feeds `monitor`.
inline void NarrowTransposed(const float* from, const Tensor& to,
                             const kernels::TensorMonitor& monitor = {}) {
  const auto copy = [=]<typename R>() HWY_ATTR {
    Meter meter(monitor);
    for (int64_t r = 0; r < to.rows; r += kLanes) {
      for (int64_t c = 0; c < to.columns; c += kLanes) {
        Vector square[kLanes];
        for (int64_t i = 0; i < kLanes; ++i) square[i] = Load(from + (c + i) * kTileColumns + r);
        Transpose(square);
        for (int64_t i = 0; i < std::min(kLanes, to.rows - r); ++i)
          meter.Store(R(to, r + i), c, square[i]);
      }
    }
  };
  WithRows(copy, to);
}

}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
