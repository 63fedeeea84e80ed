// Rotary positions, and the sharing of keys and values among heads.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/rotary.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come before the other headers.

#include "common/status.h"
#include "kernels/cpu/entry_points.h"
#include "kernels/cpu/meter-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {
namespace {

// Some columns of one head in one row, on whichever side is read and whichever is written.
struct HeadPart {
  const kernels::Rotary& args;
  int64_t row;
  int64_t head;
  int64_t first;
  int64_t count;

  HWY_INLINE Vector Read(int64_t column) const {
    if (!args.backward) return Row(args.Packed(head, first, count), row).Load(column);
    Vector sum = Splat(0);
    for (int64_t repeat = 0; repeat < args.repeats; ++repeat)
      sum = Row(args.Spread(head, repeat, first, count), row).AddTo(column, sum);
    return sum;
  }

  HWY_INLINE void Write(int64_t column, Vector vector, Meter& meter) const {
    if (args.backward)
      return meter.Store(Row(args.Packed(head, first, count), row), column, vector);
    for (int64_t repeat = 0; repeat < args.repeats; ++repeat)
      meter.Store(Row(args.Spread(head, repeat, first, count), row), column, vector);
  }
};

void TurnRow(const kernels::Rotary& args, int64_t row) {
  const int64_t pairs = args.pairs();
  const int64_t position = pairs > 0 ? args.positions.RowAs<int32_t>()[row] : 0;
  HS_CHECK(pairs == 0 || (position >= 0 && position < args.angles.rows));
  const Row cosines(args.angles.Columns({0, pairs}), position);
  const Row sines(args.angles.Columns({pairs, 2 * pairs}), position);
  Meter meter(args.monitor);
  for (int64_t head = 0, heads = args.heads(); head < heads; ++head) {
    const HeadPart low{args, row, head, 0, pairs};
    const HeadPart high{args, row, head, pairs, pairs};
    for (int64_t c = 0; c < pairs; c += kLanes) {
      const Vector cosine = cosines.Load(c);
      const Vector sine = args.backward ? hn::Neg(sines.Load(c)) : sines.Load(c);
      const Vector x = low.Read(c);
      const Vector y = high.Read(c);
      low.Write(c, hn::NegMulAdd(y, sine, hn::Mul(x, cosine)), meter);
      high.Write(c, hn::MulAdd(x, sine, hn::Mul(y, cosine)), meter);
    }
    const HeadPart rest{args, row, head, 2 * pairs, args.head_size - 2 * pairs};
    for (int64_t c = 0; c < rest.count; c += kLanes) rest.Write(c, rest.Read(c), meter);
  }
}

void RunRotary(const kernels::Rotary& args, ThreadPool& pool) {
  ForEachRow(args.spread, pool, [&](int64_t row) HWY_ATTR { TurnRow(args, row); });
}

}  // namespace
}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfstep::cpu {
HS_DISPATCH(Rotary)
}  // namespace halfstep::cpu
#endif
