// Matrix products. Operands are converted to the Method's format while they are packed, so 16-bit
// inputs cost no more than 32-bit ones and halve the memory traffic.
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
#include "kernels/cpu/amx.h"
#include "kernels/cpu/entry_points.h"
#include "kernels/cpu/meter-inl.h"
#include "kernels/cpu/packing-inl.h"
#include "kernels/cpu/prefetcher.h"
#include "kernels/cpu/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {
namespace {

constexpr int kTileRows = 6;

// How a product of one depth and type is cut up for the caches. A tile is a strip of rows by a
// panel of columns.
class Blocking {
 public:
  Blocking(DType dtype, int64_t depth)
      : method(MethodFor(dtype)),
        strip_rows(method.on_amx() ? kAmxBlock : kTileRows),
        // AMX needs its rows of A in the first-level cache, and its sums in the second.
        band_rows(method.on_amx() ? kAmxBlock : int64_t{8} * kTileRows),
        max_block_rows((method.on_amx() ? 16 : 22) * band_rows),
        panel_columns(method.on_amx() ? kAmxBlock : kTileColumns),
        slabs(CeilDiv(method.LeftWords(depth), method.on_amx() ? 256 : 384)),
        depth_(depth) {}

  // Returns share `part` of `total`, in whole multiples of `unit` but for the end.
  static Range AlignedShare(int64_t total, int64_t unit, int64_t parts, int64_t part) {
    const Range units = Share(CeilDiv(total, unit), parts, part);
    return {units.begin * unit, std::min(total, units.end * unit)};
  }

  Range Depths(int64_t slab) const { return AlignedShare(depth_, DepthUnit(), slabs, slab); }
  int64_t MaxSlabDepth() const {
    return CeilDiv(CeilDiv(depth_, DepthUnit()), slabs) * DepthUnit();
  }
  // Returns the words of one packed panel of B. Every slab has room for the deepest.
  int64_t PanelWords() const { return method.Steps(MaxSlabDepth()) * panel_columns; }
  int64_t PanelsIn(int64_t columns) const { return CeilDiv(columns, panel_columns); }

  // Packs one slab of the `columns` of `b`.
  void PackB(const Tensor& b, bool transposed, int64_t slab, Range columns, float* to) const {
    PackRight(method, SlabOf(b, transposed, slab, columns), transposed,
              RoundUp(columns.size(), method.on_amx() ? kAmxBlock : kLanes),
              {to, panel_columns, panel_columns, PanelWords()});
  }

  // Returns one slab of some rows of A or columns of B, as it is stored.
  Tensor SlabOf(const Tensor& operand, bool depth_is_along_rows, int64_t slab, Range part) const {
    return depth_is_along_rows ? operand.Rows(part).Columns(Depths(slab))
                               : operand.Rows(Depths(slab)).Columns(part);
  }

  const Method method;
  const int64_t strip_rows;
  const int64_t band_rows;
  const int64_t max_block_rows;  // Bounds the FP32 partial sums that a task keeps between slabs.
  const int64_t panel_columns;
  const int64_t slabs;

 private:
  int64_t DepthUnit() const { return method.format == Format::kPairs ? 32 : 16; }

  const int64_t depth_;
};

// How the output is divided among tasks.
class Grid {
 public:
  // Packing is repeated for each block, so blocks are as large as the cache allows. They are cut
  // further in whichever way lets the busiest thread end soonest.
  Grid(const Blocking& blocking, const Tensor& out, int64_t depth, int64_t threads)
      : blocking_(blocking), out_(out) {
    constexpr int64_t kMinThreadWork = 1 << 19;
    // Packing a row of A, or a column of B, costs about as much as this many more of the other.
    constexpr int64_t kPackingCost = 16;
    threads = std::clamp<int64_t>(out.elements() * depth / kMinThreadWork, 1, threads);
    const int64_t strips = CeilDiv(out.rows, blocking.strip_rows);
    const int64_t panels = blocking.PanelsIn(out.columns);
    const int64_t fewest_down = CeilDiv(out.rows, blocking.max_block_rows);
    const int64_t fewest_across = CeilDiv(
        panels, std::clamp<int64_t>(SecondLevelCacheBytes() * 5 / 8 / (4 * blocking.PanelWords()),
                                    1, 512 / blocking.panel_columns));
    int64_t least = std::numeric_limits<int64_t>::max();
    for (int64_t across = fewest_across; across <= std::min(panels, fewest_across + threads - 1);
         ++across) {
      for (const int64_t more_rounds : {0, 1}) {
        const int64_t rounds = CeilDiv(fewest_down * across, threads) + more_rounds;
        const int64_t down = std::min(strips, rounds * threads / across);
        const int64_t cost = rounds * (CeilDiv(strips, down) * blocking.strip_rows + kPackingCost) *
                             (CeilDiv(panels, across) * blocking.panel_columns + kPackingCost);
        if (cost >= least) continue;
        least = cost;
        row_blocks_ = down;
        column_blocks_ = across;
      }
    }
  }

  int64_t blocks() const { return row_blocks_ * column_blocks_; }
  Range RowsOf(int64_t block) const {
    return Blocking::AlignedShare(out_.rows, blocking_.strip_rows, row_blocks_,
                                  block / column_blocks_);
  }
  Range ColumnsOf(int64_t block) const {
    return Blocking::AlignedShare(out_.columns, blocking_.panel_columns, column_blocks_,
                                  block % column_blocks_);
  }

 private:
  const Blocking& blocking_;
  const Tensor& out_;
  int64_t row_blocks_ = 1;
  int64_t column_blocks_ = 1;
};

// Computes a tile of up to kVectors vectors, or fewer if that covers `columns`.
template <bool kPairs, int kVectors = kTileVectors>
HWY_NOINLINE void RunTile(int64_t columns, const Product& tile) {
  if constexpr (kVectors > 1) {
    if (columns <= (kVectors - 1) * kLanes) return RunTile<kPairs, kVectors - 1>(columns, tile);
  }
  for (int64_t i = 0; tile.accumulate && i < kTileRows * kTileColumns; i += 16)
    hwy::Prefetch(tile.c + i);
  MultiplyTile<kTileRows, kVectors, kPairs>({tile.a, tile.a_row_stride, 1, tile.b, kTileColumns,
                                             tile.c, kTileColumns, tile.steps, tile.accumulate});
}

// One task's part of a product.
class Block {
 public:
  Block(const kernels::Matmul& args, const Blocking& blocking, Range rows, Range columns,
        Scratch& scratch)
      : args_(args),
        blocking_(blocking),
        rows_(rows),
        columns_(columns),
        panels_(blocking.PanelsIn(columns.size())),
        panel_words_(blocking.PanelWords()),
        // So that packed rows of A start on different cache sets.
        band_stride_(blocking.method.LeftWords(blocking.MaxSlabDepth()) | 16),
        packed_b_(scratch.Floats(panels_ * panel_words_)),
        packed_a_(scratch.Floats(blocking.band_rows * band_stride_)),
        sums_(scratch.Floats(RoundUp(blocking.slabs > 1 ? rows.size() : 1, blocking.strip_rows) *
                             panels_ * blocking.panel_columns)) {}

  // `next_columns` are those of the block that this thread will probably get next.
  void Run(Range next_columns) {
    const AmxScope amx(blocking_.method);
    const int64_t tiles = CeilDiv(rows_.size(), blocking_.strip_rows) * panels_;
    for (int64_t slab = 0; slab < blocking_.slabs; ++slab) {
      if (args_.packed_b == nullptr)
        blocking_.PackB(args_.b, args_.transpose_b, slab, columns_, packed_b_);
      const float* b =
          args_.packed_b == nullptr ? packed_b_ : StoredB(slab, columns_).RowAs<float>();
      Prefetcher next_b(
          slab + 1 < blocking_.slabs ? StoredB(slab + 1, columns_) : StoredB(0, next_columns),
          tiles);
      for (int64_t row = rows_.begin; row < rows_.end; row += blocking_.band_rows)
        RunBand(slab, row, b, next_b);
    }
  }

 private:
  Range BandAt(int64_t row) const { return {row, std::min(rows_.end, row + blocking_.band_rows)}; }

  // The memory that some columns of B are read from in a slab.
  Tensor StoredB(int64_t slab, Range columns) const {
    if (columns.size() == 0) return {};
    if (args_.packed_b == nullptr)
      return blocking_.SlabOf(args_.b, args_.transpose_b, slab, columns);
    const int64_t panel =
        slab * blocking_.PanelsIn(args_.out.columns) + blocking_.PanelsIn(columns.begin);
    constexpr int64_t kRowWords = 128;
    return Tensor::Dense(const_cast<std::byte*>(args_.packed_b) + 4 * panel * panel_words_,
                         DType::kF32, blocking_.PanelsIn(columns.size()) * panel_words_ / kRowWords,
                         kRowWords);
  }

  Tensor BandOfA(int64_t slab, int64_t row) const {
    return blocking_.SlabOf(args_.a, !args_.transpose_a, slab, BandAt(row));
  }

  Tensor BandAfter(int64_t slab, int64_t row) const {
    if (BandAt(row).end < rows_.end) return BandOfA(slab, BandAt(row).end);
    return slab + 1 < blocking_.slabs ? BandOfA(slab + 1, rows_.begin) : Tensor{};
  }

  // Returns `band` as rows of words. That takes no copy if it has that form already.
  Tensor PackA(const Tensor& band, int64_t rows) const {
    const int64_t per_word = 4 / SizeOf(band.dtype);
    const bool is_packed = (per_word == 1 || blocking_.method.unit == Unit::kBF16Dot) &&
                           !args_.transpose_a && rows % kTileRows == 0 &&
                           band.columns % per_word == 0 && band.stride % per_word == 0 &&
                           reinterpret_cast<uintptr_t>(band.data) % 4 == 0;
    if (is_packed) return {.data = band.data, .stride = band.stride / per_word};
    PackLeft(blocking_.method, band, args_.transpose_a, RoundUp(rows, blocking_.strip_rows),
             packed_a_, band_stride_);
    return {.data = reinterpret_cast<std::byte*>(packed_a_), .stride = band_stride_};
  }

  void RunBand(int64_t slab, int64_t first_row, const float* b, Prefetcher& next_b) {
    const Method method = blocking_.method;
    const int64_t strip_rows = blocking_.strip_rows;
    const int64_t panel_columns = blocking_.panel_columns;
    const Range band = BandAt(first_row);
    const bool last_slab = slab + 1 == blocking_.slabs;
    const int64_t steps = method.Steps(blocking_.Depths(slab).size());
    const Tensor a = PackA(BandOfA(slab, first_row), band.size());
    Prefetcher next_band(BandAfter(slab, first_row), CeilDiv(band.size(), strip_rows) * panels_);
    for (int64_t row = band.begin; row < band.end; row += strip_rows) {
      const Range strip{row, std::min(band.end, row + strip_rows)};
      float* sums =
          sums_ + (blocking_.slabs > 1 ? (row - rows_.begin) * panels_ * panel_columns : 0);
      Prefetcher out(last_slab ? args_.out.Rows(strip).Columns(columns_) : Tensor{}, panels_);
      Prefetcher addend(last_slab ? args_.addend.Rows(strip).Columns(columns_) : Tensor{}, panels_);
      Product tile{a.RowAs<float>(row - band.begin),
                   a.stride,
                   1,
                   b,
                   panel_columns,
                   sums,
                   panel_columns,
                   steps,
                   slab > 0};
      for (int64_t left = columns_.size(); left > 0; left -= panel_columns) {
        next_band.Advance();
        next_b.Advance();
        out.Advance();
        addend.Advance();
        if (method.on_amx()) {
          MultiplyOnAmx(method.format, kAmxBlock, kAmxBlock, tile);
        } else {
          method.unit == Unit::kBF16Dot ? RunTile<true>(left, tile) : RunTile<false>(left, tile);
        }
        tile.b += panel_words_;
        tile.c += strip_rows * panel_columns;
      }
      if (!last_slab) continue;
      method.on_amx() ? Finish<kAmxBlock, kAmxBlock>(strip, sums)
                      : Finish<kTileRows, kTileColumns>(strip, sums);
    }
  }

  // Adds the bias and the addend to a strip of tiles, and rounds it into the output.
  template <int64_t kRows, int64_t kColumns>
  HWY_NOINLINE void Finish(Range strip, const float* sums) const {
    const Tensor outs = args_.out.Rows(strip).Columns(columns_);
    const Tensor addends = args_.addend.Rows(strip).Columns(columns_);
    const Tensor biases = args_.bias.Columns(columns_);
    const auto store = [=, monitor = args_.monitor]<typename R>() HWY_ATTR {
      const R bias(biases, 0);
      const auto columns = static_cast<uint64_t>(outs.columns);
      Meter meter(monitor);
      for (int64_t r = 0; r < outs.rows; ++r) {
        const R addend(addends, r);
        const R out(outs, r);
        const float* from = sums + r * kColumns;
        for (uint64_t c = 0; c < columns; c += kLanes) {
          const Vector sum = Load(from + c / kColumns * (kRows * kColumns) + c % kColumns);
          const auto column = static_cast<int64_t>(c);
          meter.Store(out, column, addend.AddTo(column, bias.AddTo(column, sum)));
        }
      }
    };
    WithRows(store, outs, addends, biases);
  }

  const kernels::Matmul& args_;
  const Blocking& blocking_;
  const Range rows_;
  const Range columns_;
  const int64_t panels_;
  const int64_t panel_words_;
  const int64_t band_stride_;
  float* const packed_b_;  // [panel][step][column]
  float* const packed_a_;  // [row][band_stride_]
  float* const sums_;      // [strip][panel][row][column]
};

void RunMatmul(const kernels::Matmul& args, ThreadPool& pool) {
  const int64_t depth = args.transpose_a ? args.a.rows : args.a.columns;
  const Blocking blocking(args.a.dtype, depth);
  const Grid grid(blocking, args.out, depth, pool.threads());
  pool.Run(grid.blocks(), [&](int64_t task, Scratch& scratch) HWY_ATTR {
    const int64_t next = task + 1;
    Block(args, blocking, grid.RowsOf(task), grid.ColumnsOf(task), scratch)
        .Run(next < grid.blocks() ? grid.ColumnsOf(next) : Range{});
  });
}

// The copy is [slab][panel][step][column].
int64_t PackWhole(const Tensor& b, bool transposed, std::byte* to) {
  const Blocking blocking(b.dtype, transposed ? b.columns : b.rows);
  const int64_t columns = transposed ? b.rows : b.columns;
  const int64_t slab_words = blocking.PanelsIn(columns) * blocking.PanelWords();
  for (int64_t slab = 0; to != nullptr && slab < blocking.slabs; ++slab)
    blocking.PackB(b, transposed, slab, {0, columns},
                   reinterpret_cast<float*>(to) + slab * slab_words);
  return 4 * blocking.slabs * slab_words;
}

}  // namespace
}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfstep::cpu {
HS_DISPATCH(Matmul)
HWY_EXPORT(PackWhole);
int64_t PackOperand(const Tensor& b, bool transpose_b, std::byte* to) {
  return HWY_DYNAMIC_DISPATCH(PackWhole)(b, transpose_b, to);
}
}  // namespace halfstep::cpu
#endif
