// To and from the integers of an exact sum. Only AVX-512 converts vectors to 64-bit integers, so
// that last part is left to the compiler.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/fixed_point.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come before the other headers.

#include "kernels/cpu/entry_points.h"
#include "kernels/cpu/meter-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlock = 4096;

Range BlockOf(const Tensor& row, int64_t block) {
  return {block * kBlock, std::min(row.columns, (block + 1) * kBlock)};
}

void RunFixedPointAdd(const kernels::FixedPointAdd& args, ThreadPool& pool) {
  pool.Run(CeilDiv(args.x.columns, kBlock), [&](int64_t block, Scratch& scratch) HWY_ATTR {
    const Range part = BlockOf(args.x, block);
    const Row x(args.x.Columns(part), 0);
    float* units = scratch.Floats(kBlock);
    Meter meter(args.monitor);
    for (int64_t i = 0; i < part.size(); i += kLanes) {
      const Vector value = hn::Mul(x.Load(i), Splat(args.scale));
      meter.Note(x, i, value);
      const Vector kept = hn::IfThenElseZero(hn::Le(hn::Abs(value), Splat(args.limit)), value);
      Store(hn::Round(hn::Mul(kept, Splat(1 / kernels::kFixedPointUnit))), units + i);
    }
    auto* sums = args.sums.Columns(part).RowAs<int64_t>();
    if (!args.accumulate) std::fill_n(sums, part.size(), 0);
    for (int64_t i = 0, end = part.size(); i < end; ++i) sums[i] += static_cast<int64_t>(units[i]);
  });
}

void RunFixedPointRead(const kernels::FixedPointRead& args, ThreadPool& pool) {
  pool.Run(CeilDiv(args.out.columns, kBlock), [&](int64_t block, Scratch& /*scratch*/) HWY_ATTR {
    const Range part = BlockOf(args.out, block);
    const auto* sums = args.sums.RowAs<int64_t>();
    auto* out = args.out.RowAs<float>();
    const float scale = args.scale;
    for (int64_t i = part.begin; i < part.end; ++i)
      out[i] = static_cast<float>(sums[i]) * kernels::kFixedPointUnit * scale;
  });
}

}  // namespace
}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfstep::cpu {
HS_DISPATCH(FixedPointAdd)
HS_DISPATCH(FixedPointRead)
}  // namespace halfstep::cpu
#endif
