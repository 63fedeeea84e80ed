// Matrix products. Operands are widened to FP32 while they are packed, so 16-bit inputs cost no
// more than 32-bit ones and halve the memory traffic. Where the processor multiplies pairs of BF16
// values, two neighbours along the depth are packed into each 32-bit word instead.
//
// A task is a block of the output. For each slab of the depth it packs its columns of B, which then
// stay in the second-level cache while bands of A are packed and run past them. The depth is never
// split between threads, and its slabs depend on the shape alone, so the bits do too.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come before the other headers.

#include <hwy/cache_control.h>

#include "common/host.h"
#include "kernels/cpu/entry_points.h"
#include "kernels/cpu/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kTileRows = 6;
constexpr int64_t kSlabDepth = 384;
constexpr int64_t kBandRows = 8 * kTileRows;
// Packed rows of A start on different cache sets.
constexpr int64_t kBandStride = kSlabDepth + 16;
// Bounds the FP32 partial sums that a task keeps between slabs.
constexpr int64_t kMaxBlockRows = 22 * kBandRows;

struct Grid {
  int64_t row_blocks;
  int64_t column_blocks;
};

// Packing is repeated for each block, so blocks are as large as the cache allows, and are then cut
// only until the threads have equal shares.
Grid ChooseGrid(const Tensor& out, int64_t depth, int threads) {
  const int64_t panel_bytes = std::min(depth, kSlabDepth) * kTileColumns * 4;
  const int64_t panels =
      std::clamp<int64_t>(SecondLevelCacheBytes() * 5 / 8 / panel_bytes, 1, 512 / kTileColumns);
  Grid grid{CeilDiv(out.rows, kMaxBlockRows), CeilDiv(out.columns, panels * kTileColumns)};
  constexpr int64_t kMinBlockWork = 1 << 20;
  for (int64_t blocks = grid.row_blocks * grid.column_blocks;
       blocks % threads != 0 && blocks < int64_t{8} * threads &&
       out.elements() * depth / blocks > kMinBlockWork;
       blocks = grid.row_blocks * grid.column_blocks) {
    const int64_t rows = out.rows / grid.row_blocks;
    const int64_t columns = out.columns / grid.column_blocks;
    if (columns > 2 * rows && columns >= 2 * kTileColumns) {
      ++grid.column_blocks;
    } else if (rows >= 2 * kTileRows) {
      ++grid.row_blocks;
    } else {
      break;
    }
  }
  return grid;
}

// Share `part` of `total`, in whole multiples of `unit` but for the end.
Range AlignedShare(int64_t total, int64_t unit, int64_t parts, int64_t part) {
  const Range units = Share(CeilDiv(total, unit), parts, part);
  return {units.begin * unit, std::min(total, units.end * unit)};
}

// Asks for the cache lines of a tensor a few rows at a time, so that they arrive while the tiles in
// between are computed. The hardware does not see a stride this long coming.
class Prefetcher {
 public:
  Prefetcher(const Tensor& tensor, int64_t portions)
      : tensor_(tensor), rows_at_once_(CeilDiv(tensor.rows, portions)) {}

  HWY_INLINE void Advance() {
    const int64_t bytes = tensor_.columns * SizeOf(tensor_.dtype);
    for (const int64_t end = std::min(tensor_.rows, row_ + rows_at_once_); row_ < end; ++row_) {
      const std::byte* data = tensor_.At(row_);
      for (int64_t offset = 0; offset < bytes; offset += 64)
        __builtin_prefetch(data + offset, 0, 2);
      __builtin_prefetch(data + bytes - 1, 0, 2);
    }
  }

 private:
  Tensor tensor_;
  int64_t rows_at_once_;
  int64_t row_ = 0;
};

int64_t DepthOf(const kernels::Matmul& args) {
  return args.transpose_a ? args.a.rows : args.a.columns;
}

bool CanPair(const kernels::Matmul& args) {
  const bool wanted = kLanes == 16 ? HasBF16Products() : pair_bf16_for_test;
  return wanted && args.a.dtype == DType::kBF16 && DepthOf(args) % 2 == 0 &&
         (args.transpose_a || args.a.stride % 2 == 0) &&
         (!args.transpose_b || args.b.stride % 2 == 0);
}

// An operand at half the depth. If that runs along its rows, pairs are words already. Otherwise
// this views the even rows, for DepthRow.
Tensor Paired(const Tensor& operand, bool depth_along_rows) {
  if (depth_along_rows)
    return {operand.data, DType::kF32, operand.rows, operand.columns / 2, operand.stride / 2};
  return {operand.data, operand.dtype, operand.rows / 2, operand.columns, operand.stride * 2};
}

// A row of an operand whose depth runs down its columns, as the words that a tile reads.
template <bool kPairs, typename R = Row>
class DepthRow {
 public:
  DepthRow(const Tensor& operand, int64_t row)
      : even_(operand, row),
        odd_(Tensor::Dense(operand.At(row, kPairs ? operand.stride / 2 : 0), operand.dtype, 1,
                           operand.columns),
             0) {}

  HWY_INLINE Vector Load(int64_t column) const {
    if constexpr (!kPairs) return even_.Load(column);
    const Words low = hn::ShiftRight<16>(hn::BitCast(kWords, even_.Load(column)));
    return hn::Or(hn::BitCast(kFloats, low), odd_.Load(column));
  }

 private:
  R even_;
  R odd_;
};

// With kPairs, the operands are Paired.
template <bool kPairs>
class Block {
 public:
  Block(const kernels::Matmul& args, Range rows, Range columns, Scratch& scratch)
      : args_(args),
        rows_(rows),
        columns_(columns),
        depth_(DepthOf(args)),
        slabs_(CeilDiv(depth_, kSlabDepth)),
        panels_(CeilDiv(columns.size(), kTileColumns)),
        packed_b_(scratch.Floats(panels_ * kPanelFloats)),
        packed_a_(scratch.Floats(kBandFloats)),
        paired_a_(kPairs ? scratch.Floats(kSlabDepth * kBandRows) : nullptr),
        sums_(scratch.Floats((slabs_ > 1 ? RoundUp(rows.size(), kTileRows) : kTileRows) * panels_ *
                             kTileColumns)) {}

  void Run() {
    for (int64_t slab = 0; slab < slabs_; ++slab) {
      PackB(Depths(slab));
      for (int64_t row = rows_.begin; row < rows_.end; row += kBandRows) RunBand(slab, row);
    }
  }

 private:
  static constexpr int64_t kPanelFloats = kSlabDepth * kTileColumns;
  static constexpr int64_t kBandFloats = (kBandRows + kLanes) * kBandStride;

  Range Depths(int64_t slab) const { return AlignedShare(depth_, 16, slabs_, slab); }
  Range BandAt(int64_t row) const { return {row, std::min(rows_.end, row + kBandRows)}; }
  Range Panel(int64_t panel) const {
    const int64_t first = columns_.begin + panel * kTileColumns;
    return {first, std::min(columns_.end, first + kTileColumns)};
  }

  // The part of A, as it is stored, that a band reads in a slab.
  Tensor BandOfA(int64_t slab, int64_t row) const {
    return args_.transpose_a ? args_.a.Rows(Depths(slab)).Columns(BandAt(row))
                             : args_.a.Rows(BandAt(row)).Columns(Depths(slab));
  }

  Tensor BandAfter(int64_t slab, int64_t row) const {
    if (row + kBandRows < rows_.end) return BandOfA(slab, row + kBandRows);
    return slab + 1 < slabs_ ? BandOfA(slab + 1, rows_.begin) : Tensor{};
  }

  HWY_NOINLINE void PackB(Range depths) {
    if (args_.transpose_b) {
      for (int64_t panel = 0; panel < panels_; ++panel) {
        WidenTransposed(args_.b.Rows(Panel(panel)).Columns(depths),
                        packed_b_ + panel * kPanelFloats);
      }
      return;
    }
    const Tensor slab = args_.b.Rows(depths).Columns(columns_);
    const auto copy = [slab, packed = packed_b_]<typename R>() HWY_ATTR {
      constexpr int64_t kRowsAhead = 8;
      Prefetcher ahead(slab.Rows({std::min(kRowsAhead, slab.rows), slab.rows}), slab.rows);
      for (int64_t k = 0; k < slab.rows; ++k) {
        ahead.Advance();
        const DepthRow<kPairs, R> row(slab, k);
        float* to = packed + k * kTileColumns;
        for (int64_t first = 0; first < slab.columns; first += kTileColumns, to += kPanelFloats) {
          for (int64_t c = 0; c < kTileColumns; c += kLanes)
            Store(first + c < slab.columns ? row.Load(first + c) : Splat(0), to + c);
        }
      }
    };
    WithRows(copy, slab);
  }

  Tensor PairRows(const Tensor& band) const {
    for (int64_t k = 0; k < band.rows; ++k) {
      const DepthRow<kPairs> row(band, k);
      for (int64_t c = 0; c < band.columns; c += kLanes)
        Store(row.Load(c), paired_a_ + k * kBandRows + c);
    }
    return {reinterpret_cast<std::byte*>(paired_a_), DType::kF32, band.rows, band.columns,
            kBandRows};
  }

  HWY_NOINLINE void PackA(const Tensor& band) {
    if (!args_.transpose_a) {
      Widen(band, RoundUp(band.rows, kTileRows), packed_a_, kBandStride);
      return;
    }
    // Transposing costs less than the cache lines that tiles would waste on a band left as it is.
    const Tensor source = kPairs ? PairRows(band) : band;
    WidenTransposed(source, source.rows, packed_a_, kBandStride);
    for (int64_t r = RoundUp(source.columns, kLanes); r < RoundUp(source.columns, kTileRows); ++r)
      std::fill_n(packed_a_ + r * kBandStride, source.rows, 0.0F);
  }

  void RunBand(int64_t slab, int64_t first_row) {
    const Range band = BandAt(first_row);
    const bool last_slab = slab + 1 == slabs_;
    PackA(BandOfA(slab, first_row));
    Prefetcher next_band(BandAfter(slab, first_row), CeilDiv(band.size(), kTileRows) * panels_);
    const int64_t stride = panels_ * kTileColumns;
    for (int64_t row = band.begin; row < band.end; row += kTileRows) {
      const Range strip{row, std::min(band.end, row + kTileRows)};
      float* sums = sums_ + (slabs_ > 1 ? (row - rows_.begin) * stride : 0);
      Prefetcher out(last_slab ? args_.out.Rows(strip).Columns(columns_) : Tensor{}, panels_);
      Prefetcher addend(
          last_slab && args_.addend ? args_.addend.Rows(strip).Columns(columns_) : Tensor{},
          panels_);
      for (int64_t panel = 0; panel < panels_; ++panel) {
        next_band.Advance();
        out.Advance();
        addend.Advance();
        RunTile(packed_a_ + (row - band.begin) * kBandStride, packed_b_ + panel * kPanelFloats,
                sums + panel * kTileRows * kTileColumns, Depths(slab).size(), slab > 0);
      }
      if (last_slab) Finish(strip, sums);
    }
  }

  static HWY_NOINLINE void RunTile(const float* a, const float* b, float* sums, int64_t depth,
                                   bool accumulate) {
    for (int64_t i = 0; i < kTileRows * kTileColumns; i += 16) hwy::Prefetch(sums + i);
    MultiplyTile<kTileRows, kTileVectors, kPairs>(
        {a, kBandStride, 1, b, kTileColumns, sums, kTileColumns, depth, accumulate});
  }

  // Adds the bias and the addend to a strip of tiles, and rounds it into the output.
  HWY_NOINLINE void Finish(Range strip, const float* sums) const {
    const Tensor outs = args_.out.Rows(strip).Columns(columns_);
    const Tensor addends = args_.addend.Rows(strip).Columns(columns_);
    const Tensor biases = args_.bias.Columns(columns_);
    const auto store = [=, monitor = args_.monitor]<typename R>() HWY_ATTR {
      const R bias(biases, 0);
      const int64_t columns = outs.columns;
      Meter meter(monitor);
      for (int64_t r = 0; r < outs.rows; ++r) {
        const R addend(addends, r);
        const R out(outs, r);
        const float* from = sums + r * kTileColumns;
        for (int64_t first = 0; first < columns; first += kTileColumns) {
          for (int64_t c = 0; c < kTileColumns; c += kLanes) {
            if (HWY_UNLIKELY(first + c >= columns)) break;
            const Vector sum = Load(from + first * kTileRows + c);
            meter.Store(out, first + c, addend.AddTo(first + c, bias.AddTo(first + c, sum)));
          }
        }
      }
    };
    WithRows(store, outs, addends, biases);
  }

  const kernels::Matmul& args_;
  const Range rows_;
  const Range columns_;
  const int64_t depth_;
  const int64_t slabs_;
  const int64_t panels_;
  float* const packed_b_;  // [panel][depth][kTileColumns]
  float* const packed_a_;  // [row][kBandStride]
  float* const paired_a_;  // [depth][kBandRows]: a transposed band on its way there.
  float* const sums_;      // [strip][panel][kTileRows][kTileColumns]
};

template <bool kPairs>
void RunBlocks(const kernels::Matmul& args, ThreadPool& pool) {
  const Grid grid = ChooseGrid(args.out, DepthOf(args), pool.threads());
  pool.Run(grid.row_blocks * grid.column_blocks, [&](int64_t task, Scratch& scratch) HWY_ATTR {
    Block<kPairs>(
        args, AlignedShare(args.out.rows, kTileRows, grid.row_blocks, task / grid.column_blocks),
        AlignedShare(args.out.columns, kTileColumns, grid.column_blocks, task % grid.column_blocks),
        scratch)
        .Run();
  });
}

void RunMatmul(const kernels::Matmul& args, ThreadPool& pool) {
  if (!CanPair(args)) return RunBlocks<false>(args, pool);
  kernels::Matmul paired = args;
  paired.a = Paired(args.a, !args.transpose_a);
  paired.b = Paired(args.b, args.transpose_b);
  RunBlocks<true>(paired, pool);
}

}  // namespace
}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfstep::cpu {
HS_DISPATCH(Matmul)
}  // namespace halfstep::cpu
#endif
