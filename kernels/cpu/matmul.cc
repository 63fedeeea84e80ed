// Matrix products. Operands are converted to the Method's format while they are packed, so 16-bit
// inputs cost no more than 32-bit ones and halve the memory traffic.
//
// A task is a block of the output. For each slab of the depth it packs its columns of B, which then
// stay in the second-level cache while bands of A run past them. Where they can, one band's tiles
// convert the next band, and round their own results. The depth is never split between threads, and
// its slabs depend on the shape alone, so the bits do too.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come before the other headers.

#include "kernels/cpu/blocking-inl.h"
#include "kernels/cpu/entry_points.h"
#include "kernels/cpu/prefetcher.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {
namespace {

// One task's part of a product.
class Block {
 public:
  Block(const kernels::Matmul& args, const Blocking& blocking, Right right, Range rows,
        Range columns, Scratch& scratch)
      : args_(args),
        blocking_(blocking),
        rows_(rows),
        columns_(columns),
        panels_(blocking.PanelsIn(columns.size())),
        panel_words_(blocking.PanelWords()),
        // So that packed rows of A start on different cache sets.
        band_stride_(blocking.method.LeftWords(blocking.MaxSlabDepth()) | 16),
        right_(right),
        packed_b_(scratch.Floats(panels_ * panel_words_)),
        packed_a_(scratch.Floats(blocking.band_rows * band_stride_)),
        next_packed_a_(scratch.Floats(blocking.band_rows * band_stride_)),
        sums_(scratch.Floats(RoundUp(blocking.slabs > 1 ? rows.size() : 1, blocking.strip_rows) *
                             panels_ * blocking.panel_columns)) {}

  // `next_columns` are those of the block that this thread will probably get next.
  void Run(Range next_columns) {
    const AmxScope amx(blocking_.method);
    const int64_t tiles = CeilDiv(rows_.size(), blocking_.strip_rows) * panels_;
    for (int64_t slab = 0; slab < blocking_.slabs; ++slab) {
      const bool packs = args_.packed_b == nullptr && right_ != Right::kHalves;
      if (packs) blocking_.PackB(args_.b, args_.transpose_b, slab, columns_, packed_b_);
      const float* b = packs ? packed_b_ : StoredB(slab, columns_).RowAs<float>();
      next_b_ = Prefetcher(
          slab + 1 < blocking_.slabs ? StoredB(slab + 1, columns_) : StoredB(0, next_columns),
          tiles);
      for (int64_t row = rows_.begin; row < rows_.end; row += blocking_.band_rows)
        RunBand(slab, row, b);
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

  // Vector units read single words of A, so a transposed band is packed as it lies.
  bool PacksAByStep() const { return args_.transpose_a && !blocking_.method.on_amx(); }
  int64_t PackedAStride() const { return PacksAByStep() ? blocking_.band_rows : band_stride_; }

  // Returns `band` as words. That takes no copy if it has that form already, or if the tiles of the
  // band before it have converted it.
  LeftOperand PackA(const Tensor& band, int64_t rows) {
    const Method method = blocking_.method;
    const int64_t per_word = 4 / SizeOf(band.dtype);
    const bool is_packed = (per_word == 1 || method.unit == Unit::kBF16Dot) && !args_.transpose_a &&
                           rows % 2 == 0 && HasWholeWords(band);
    if (is_packed) return {band.RowAs<float>(), band.stride / per_word};
    if (widener_) {
      widener_->ConvertRest();
      std::swap(packed_a_, next_packed_a_);
    } else if (PacksAByStep()) {
      PackRight(method, band, false, RoundUp(rows, kLanes), {packed_a_, PackedAStride()});
    } else {
      PackLeft(method, band, args_.transpose_a, RoundUp(rows, blocking_.strip_rows), packed_a_,
               PackedAStride());
    }
    if (PacksAByStep()) return {packed_a_, 1, PackedAStride()};
    return {packed_a_, PackedAStride()};
  }

  // Has `band` fetched during the first of the next so many `tiles`, and converted by the last few.
  void PrepareA(const Tensor& band, int64_t tiles, int64_t steps) {
    widener_.reset();
    tiles_until_widening_ = tiles;
    if (!blocking_.method.on_amx() && Widener::Suitable(band)) {
      widener_.emplace(band, next_packed_a_, PackedAStride());
      tiles_until_widening_ -= CeilDiv(widener_->squares_left() * kLanes, steps);
    }
    next_a_ = Prefetcher(band, tiles_until_widening_);
  }

  void RunBand(int64_t slab, int64_t first_row, const float* b) {
    const int64_t strip_rows = blocking_.strip_rows;
    const int64_t panel_columns = blocking_.panel_columns;
    const Range band = BandAt(first_row);
    const int64_t steps = blocking_.method.Steps(blocking_.Depths(slab).size());
    const int64_t b_stride = right_ == Right::kHalves ? args_.b.stride / 2 : panel_columns;
    const LeftOperand a = PackA(BandOfA(slab, first_row), band.size());
    PrepareA(BandAfter(slab, first_row), CeilDiv(band.size(), strip_rows) * panels_, steps);
    for (int64_t row = band.begin; row < band.end; row += strip_rows) {
      float* const sums =
          sums_ + (blocking_.slabs > 1 ? (row - rows_.begin) * panels_ * panel_columns : 0);
      RunStrip({row, std::min(band.end, row + strip_rows)}, slab + 1 == blocking_.slabs,
               {a.data + (row - band.begin) * a.row_stride, a.row_stride, a.step_stride, b,
                b_stride, sums, panel_columns, steps, slab > 0});
    }
  }

  // Computes a row of tiles, of which `tile` is the first.
  void RunStrip(Range strip, bool last_slab, Product tile) {
    const Method method = blocking_.method;
    const auto [run_whole, run_edge] = TilesFor(right_);
    const int64_t b_step = right_ == Right::kHalves ? kTileColumns / 2 : panel_words_;
    const int64_t whole_end = method.on_amx() || strip.size() < kTileRows
                                  ? columns_.begin
                                  : columns_.end - columns_.size() % kTileColumns;
    // The columns whose tiles leave their sums for Finish.
    const Range unfinished{TileOutput::Suitable(args_) ? whole_end : columns_.begin, columns_.end};
    const bool needs_finish = last_slab && unfinished.size() > 0;
    Prefetcher out;
    Prefetcher addend;
    if (needs_finish) {
      out = Prefetcher(args_.out.Rows(strip).Columns(unfinished), panels_);
      addend = Prefetcher(args_.addend.Rows(strip).Columns(unfinished), panels_);
    }
    const float* const sums = tile.c + (unfinished.begin - columns_.begin) * blocking_.strip_rows;
    for (int64_t column = columns_.begin; column < columns_.end;
         column += blocking_.panel_columns) {
      next_a_.Advance();
      next_b_.Advance();
      if (needs_finish) {
        out.Advance();
        addend.Advance();
      }
      const bool widens = tiles_until_widening_-- <= 0 && widener_;
      if (method.on_amx()) {
        MultiplyOnAmx(method.format, kAmxBlock, kAmxBlock, tile);
      } else if (column < whole_end) {
        const TileOutput output(args_, strip.begin, column);
        run_whole(tile, widens ? &*widener_ : nullptr,
                  last_slab && column < unfinished.begin ? &output : nullptr);
      } else {
        run_edge(strip.size(), columns_.end - column, tile);
      }
      tile.b += b_step;
      tile.c += blocking_.strip_rows * blocking_.panel_columns;
    }
    if (!needs_finish) return;
    method.on_amx() ? Finish<kAmxBlock, kAmxBlock>(strip, unfinished, sums)
                    : Finish<kTileRows, kTileColumns>(strip, unfinished, sums);
  }

  // Adds the bias and the addend to the tiles in `part` of a strip, and rounds them into the
  // output.
  template <int64_t kRows, int64_t kColumns>
  HWY_NOINLINE void Finish(Range strip, Range part, const float* sums) const {
    const Tensor outs = args_.out.Rows(strip).Columns(part);
    const Tensor addends = args_.addend.Rows(strip).Columns(part);
    const Tensor biases = args_.bias.Columns(part);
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
  const Right right_;
  float* const packed_b_;  // [panel][step][column]
  float* packed_a_;        // [row][step], or [step][row] if PacksAByStep().
  float* next_packed_a_;   // Where widener_ writes.
  float* const sums_;      // [strip][panel][row][column]
  Prefetcher next_a_;
  Prefetcher next_b_;
  std::optional<Widener> widener_;  // Of the next band of A.
  int64_t tiles_until_widening_ = 0;
};

void RunMatmul(const kernels::Matmul& args, ThreadPool& pool) {
  const int64_t depth = args.transpose_a ? args.a.rows : args.a.columns;
  const Blocking blocking(args.a.dtype, depth);
  const Right right = FormOfB(args, blocking);
  const Grid grid(blocking, args, right, depth, pool.threads());
  pool.Run(grid.blocks(), [&](int64_t task, Scratch& scratch) HWY_ATTR {
    const int64_t next = task + 1;
    Block(args, blocking, right, grid.RowsOf(task), grid.ColumnsOf(task), scratch)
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
