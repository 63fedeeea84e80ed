// How a matrix product is cut up: for the caches, and among the threads.
//
// Highway includes this once for each instruction set, so the guard toggles.
#if defined(HALFSTEP_KERNELS_CPU_BLOCKING_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFSTEP_KERNELS_CPU_BLOCKING_INL_H_
#undef HALFSTEP_KERNELS_CPU_BLOCKING_INL_H_
#else
#define HALFSTEP_KERNELS_CPU_BLOCKING_INL_H_
#endif

#include "common/host.h"
#include "kernels/cpu/amx.h"
#include "kernels/cpu/matmul_tile-inl.h"
#include "kernels/cpu/packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {

// Returns the bytes of the second-level cache that a slab of B may take.
inline int64_t RoomForB() { return SecondLevelCacheBytes() * 5 / 8; }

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
        slabs(CeilDiv(method.LeftWords(depth), method.on_amx() ? 256 : 512)),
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

// Returns whether the rows of `tensor` can be read as 32-bit words.
inline bool HasWholeWords(const Tensor& tensor) {
  const int64_t size = SizeOf(tensor.dtype);
  return tensor.columns * size % 4 == 0 && tensor.stride * size % 4 == 0 &&
         reinterpret_cast<uintptr_t>(tensor.data) % 4 == 0;
}

// Returns the form in which vector units read B. Tiles that convert B for themselves are 2% slower,
// which is less than packing costs if few rows share B. The slab must then fit the cache with its
// gaps, or else its rows may evict each other.
inline Right FormOfB(const kernels::Matmul& args, const Blocking& blocking) {
  constexpr int64_t kMostRows = 384;
  if (blocking.method.unit == Unit::kBF16Dot) return Right::kPairs;
  const Tensor& b = args.b;
  const bool can_stay = b.dtype == DType::kF16 && !args.transpose_b && args.packed_b == nullptr &&
                        b.columns % kLanes == 0 && HasWholeWords(b);
  const bool gains = blocking.method.converts_aside && args.out.rows <= kMostRows &&
                     blocking.MaxSlabDepth() * b.stride * SizeOf(b.dtype) <= RoomForB();
  return can_stay && gains ? Right::kHalves : Right::kSingles;
}

// How the output is divided among tasks.
class Grid {
 public:
  // Packing is repeated for each block, so blocks are as large as the cache allows. They are cut
  // further in whichever way lets the busiest thread end soonest.
  Grid(const Blocking& blocking, const kernels::Matmul& args, Right right, int64_t depth,
       int64_t threads)
      : blocking_(blocking),
        out_(args.out),
        // Vector units pack a transposed A by whole vectors of its rows.
        row_unit_(args.transpose_a && !blocking.method.on_amx() ? 16 : blocking.strip_rows) {
    const Tensor& out = args.out;
    constexpr int64_t kMinThreadWork = 1 << 19;
    // Packing a row of A, or a column of B, costs about as much as this many more of the other.
    constexpr int64_t kPackingCost = 16;
    threads = std::clamp<int64_t>(out.elements() * depth / kMinThreadWork, 1, threads);
    const int64_t units = CeilDiv(out.rows, row_unit_);
    const int64_t panels = blocking.PanelsIn(out.columns);
    const int64_t fewest_down = CeilDiv(out.rows, blocking.max_block_rows);
    const int64_t panel_bytes = blocking.PanelWords() * (right == Right::kHalves ? 2 : 4);
    const int64_t fewest_across = CeilDiv(
        panels, std::clamp<int64_t>(RoomForB() / panel_bytes, 1, 512 / blocking.panel_columns));
    int64_t least = std::numeric_limits<int64_t>::max();
    for (int64_t across = fewest_across; across <= std::min(panels, fewest_across + threads - 1);
         ++across) {
      for (const int64_t more_rounds : {0, 1}) {
        const int64_t rounds = CeilDiv(fewest_down * across, threads) + more_rounds;
        const int64_t down = std::min(units, rounds * threads / across);
        const int64_t cost = rounds * (CeilDiv(units, down) * row_unit_ + kPackingCost) *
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
    return Blocking::AlignedShare(out_.rows, row_unit_, row_blocks_, block / column_blocks_);
  }
  Range ColumnsOf(int64_t block) const {
    return Blocking::AlignedShare(out_.columns, blocking_.panel_columns, column_blocks_,
                                  block % column_blocks_);
  }

 private:
  const Blocking& blocking_;
  const Tensor& out_;
  const int64_t row_unit_;  // Blocks have a multiple of so many rows.
  int64_t row_blocks_ = 1;
  int64_t column_blocks_ = 1;
};

}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
