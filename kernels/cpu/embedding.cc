// Reading rows of a table, and adding to them.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/embedding.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come before the other headers.

#include "common/status.h"
#include "kernels/cpu/entry_points.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {
namespace {

int64_t EntryOf(const Tensor& indices, int64_t row, const Tensor& table) {
  const int64_t entry = indices.RowAs<int32_t>()[row];
  HS_CHECK(entry >= 0 && entry < table.rows);
  return entry;
}

void RunGather(const kernels::Gather& args, ThreadPool& pool) {
  ForEachRow(args.out, pool, [&](int64_t row) HWY_ATTR {
    const Row entry(args.table, EntryOf(args.indices, row, args.table));
    const Row addend(args.addend, row);
    const Row out(args.out, row);
    for (int64_t c = 0, end = args.out.columns; c < end; c += kLanes) {
      out.Store(c, addend.AddTo(c, entry.Load(c)));
    }
  });
}

void RunScatterAdd(const kernels::ScatterAdd& args, ThreadPool& pool) {
  // Each thread owns some of the entries, so every entry gets its rows in order. Its rows
  // are mostly in other cores' caches, so one thread is faster with a small input.
  constexpr int64_t kMinThreadValues = 1 << 17;
  const int64_t owners =
      std::clamp<int64_t>(args.in.elements() / kMinThreadValues, 1, pool.threads());
  pool.Run(owners, [&](int64_t owner, Scratch& /*scratch*/) HWY_ATTR {
    for (int64_t row = 0; row < args.in.rows; ++row) {
      const int64_t index = EntryOf(args.indices, row, args.table);
      if (index % owners != owner) continue;
      const Row in(args.in, row);
      const Row entry(args.table, index);
      for (int64_t c = 0, end = args.in.columns; c < end; c += kLanes) {
        entry.Store(c, entry.AddTo(c, in.Load(c)));
      }
    }
  });
}

}  // namespace
}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfstep::cpu {
HS_DISPATCH(Gather)
HS_DISPATCH(ScatterAdd)
}  // namespace halfstep::cpu
#endif
