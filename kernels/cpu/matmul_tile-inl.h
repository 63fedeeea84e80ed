// One tile of a matrix product on vector units. Its multiply-adds leave the rest of the core idle,
// so a tile also does conversions that would otherwise take passes of their own.
//
// Highway includes this once for each instruction set, so the guard toggles.
#if defined(HALFSTEP_KERNELS_CPU_MATMUL_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFSTEP_KERNELS_CPU_MATMUL_TILE_INL_H_
#undef HALFSTEP_KERNELS_CPU_MATMUL_TILE_INL_H_
#else
#define HALFSTEP_KERNELS_CPU_MATMUL_TILE_INL_H_
#endif

#include "kernels/cpu/meter-inl.h"
#include "kernels/cpu/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {

inline constexpr int kTileRows = 6;
using WholeTileSums = TileSums<kTileRows, kTileVectors>;

// Converts an FP16 matrix to FP32, one square of kLanes by kLanes values at a time.
class Widener {
 public:
  // The rows of `to` are `stride` apart. `from` must be Suitable.
  Widener(const Tensor& from, float* to, int64_t stride)
      : from_(from), to_(to), stride_(stride), squares_left_(from.elements() / (kLanes * kLanes)) {}

  static bool Suitable(const Tensor& from) {
    return from && from.dtype == DType::kF16 && from.rows % kLanes == 0 &&
           from.columns % kLanes == 0;
  }

  int64_t squares_left() const { return squares_left_; }

  // Converts the next square, and calls `after_row` after each of its rows.
  template <typename AfterRow>
  HWY_INLINE void ConvertSquare(const AfterRow& after_row) {
    const int64_t row_bytes = from_.stride * SizeOf(DType::kF16);
    const int64_t stride = stride_;
    const std::byte* from = from_.data + row_ * row_bytes + column_ * SizeOf(DType::kF16);
    float* to = to_ + row_ * stride + column_;
#pragma GCC unroll 2
    for (int64_t i = 0; i < kLanes; ++i, from += row_bytes, to += stride) {
      Store(LoadAs(DType::kF16, from, 0), to);
      after_row();
    }
    --squares_left_;
    column_ += kLanes;
    if (column_ < from_.columns) return;
    column_ = 0;
    row_ += kLanes;
  }

  void ConvertRest() {
    while (squares_left_ > 0) ConvertSquare([] {});
  }

 private:
  Tensor from_;
  float* to_;
  int64_t stride_;
  int64_t squares_left_;
  int64_t row_ = 0;
  int64_t column_ = 0;
};

// The place in a product's output that a whole tile's sums go to, straight from the registers.
class TileOutput {
 public:
  // `args` must be Suitable.
  TileOutput(const kernels::Matmul& args, int64_t row, int64_t column)
      : args_(args), row_(row), column_(column) {}

  static bool Suitable(const kernels::Matmul& args) {
    return !args.monitor.counts && (!args.bias || args.bias.dtype == args.out.dtype) &&
           (!args.addend || args.addend.dtype == args.out.dtype);
  }

  HWY_INLINE void Fetch() const {
    Fetch<Use::kWrite>(args_.out);
    if (args_.addend) Fetch<Use::kRead>(args_.addend);
  }

  // Adds the bias and the addend to `sums`, and rounds them into the output.
  HWY_INLINE void Store(WholeTileSums& sums) const {
    if (args_.out.dtype == DType::kF16) return Store<DType::kF16>(sums);
    if (args_.out.dtype == DType::kBF16) return Store<DType::kBF16>(sums);
    Store<DType::kF32>(sums);
  }

 private:
  template <Use kUse>
  HWY_INLINE void Fetch(const Tensor& tensor) const {
    const int64_t size = SizeOf(tensor.dtype);
    for (int64_t offset = 0; offset < kTileColumns * size; offset += 64) {
      const std::byte* line = tensor.At(row_, column_) + offset;
      for (int r = 0; r < kTileRows; ++r) Prefetch<kUse>(line + r * tensor.stride * size);
    }
  }

  template <DType kType>
  HWY_INLINE void Store(WholeTileSums& sums) const {
    if (args_.bias) sums.Add<kType>(args_.bias.At(0, column_), 0);
    if (args_.addend) sums.Add<kType>(args_.addend.At(row_, column_), args_.addend.stride);
    if (args_.monitor) sums.NotePeak(args_.monitor);
    sums.Store<kType>(args_.out.At(row_, column_), args_.out.stride);
  }

  const kernels::Matmul& args_;
  const int64_t row_;
  const int64_t column_;
};

HWY_INLINE void PrefetchEarlierSums(const Product& tile) {
  for (int64_t i = 0; tile.accumulate && i < kTileRows * kTileColumns; i += 16)
    __builtin_prefetch(tile.c + i);
}

// Computes a tile of kTileRows by kTileColumns. If there is a `widener`, it converts a row at each
// step. If there is an `output`, the sums go there and not to tile.c.
template <Right kRight>
HWY_NOINLINE void RunWholeTile(const Product& tile, Widener* widener, const TileOutput* output) {
  PrefetchEarlierSums(tile);
  if (output != nullptr) output->Fetch();
  WholeTileSums sums;
  Product rest = tile;
  // A packed panel has this stride, and the loop is shorter if the compiler knows it.
  if constexpr (kRight != Right::kHalves) rest.b_stride = kTileColumns;
  if constexpr (kRight != Right::kPairs) {
    while (widener != nullptr && widener->squares_left() > 0 && rest.steps >= kLanes)
      widener->ConvertSquare([&]() HWY_ATTR { sums.TakeStep<kRight>(rest); });
  }
  sums.TakeSteps<kRight>(rest);
  if (tile.accumulate) sums.Add<DType::kF32>(tile.c, kTileColumns);
  output != nullptr ? output->Store(sums) : sums.Store<DType::kF32>(tile.c, kTileColumns);
}

// Computes a tile at the output's edge. It rounds `rows` up to an even number, and `columns` to
// whole vectors.
template <Right kRight, int kRows = kTileRows, int kVectors = kTileVectors>
HWY_NOINLINE void RunEdgeTile(int64_t rows, int64_t columns, const Product& tile) {
  if constexpr (kRows > 2) {
    if (rows <= kRows - 2) return RunEdgeTile<kRight, kRows - 2, kVectors>(rows, columns, tile);
  }
  if constexpr (kVectors > 1) {
    if (columns <= (kVectors - 1) * kLanes)
      return RunEdgeTile<kRight, kRows, kVectors - 1>(rows, columns, tile);
  }
  PrefetchEarlierSums(tile);
  MultiplyTile<kRows, kVectors, kRight>(tile);
}

// Returns RunWholeTile and RunEdgeTile for a form of the right operand.
HWY_INLINE auto TilesFor(Right right) {
  const auto both = []<Right kRight>() {
    return std::pair{&RunWholeTile<kRight>, &RunEdgeTile<kRight>};
  };
  if (right == Right::kPairs) return both.operator()<Right::kPairs>();
  if (right == Right::kHalves) return both.operator()<Right::kHalves>();
  return both.operator()<Right::kSingles>();
}

}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
