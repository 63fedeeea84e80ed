// Rotary positions.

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

// R is the kind of row that suits half of a head's pairs.
template <typename R>
void TurnRow(const kernels::Rotary& args, int64_t row) {
  const int64_t pairs = args.pairs();
  const int64_t position = pairs > 0 ? args.positions.RowAs<int32_t>()[row] : 0;
  HS_CHECK(pairs == 0 || (position >= 0 && position < args.angles.rows));
  const Row cosines(args.angles.Columns({0, pairs}), position);
  const Row sines(args.angles.Columns({pairs, 2 * pairs}), position);
  const int64_t rest = args.head_size - 2 * pairs;
  Meter meter(args.monitor);
  for (int64_t head = 0, heads = args.heads(); head < heads; ++head) {
    for (int64_t c = 0; c < pairs; c += kLanes) {
      const Vector cosine = cosines.Load(c);
      const Vector sine = args.backward ? hn::Neg(sines.Load(c)) : sines.Load(c);
      const Vector x = R(args.Source(head, 0, pairs), row).Load(c);
      const Vector y = R(args.Source(head, pairs, pairs), row).Load(c);
      meter.Store(R(args.Target(head, 0, pairs), row), c,
                  hn::NegMulAdd(y, sine, hn::Mul(x, cosine)));
      meter.Store(R(args.Target(head, pairs, pairs), row), c,
                  hn::MulAdd(x, sine, hn::Mul(y, cosine)));
    }
    for (int64_t c = 0; c < rest; c += kLanes)
      meter.Store(Row(args.Target(head, 2 * pairs, rest), row), c,
                  Row(args.Source(head, 2 * pairs, rest), row).Load(c));
  }
}

void RunRotary(const kernels::Rotary& args, ThreadPool& pool) {
  const auto run = [&]<typename R>() HWY_ATTR {
    ForEachRow(args.spread, pool, [&](int64_t row) HWY_ATTR { TurnRow<R>(args, row); });
  };
  WithRows(run, args.Source(0, 0, args.pairs()), args.Target(0, 0, args.pairs()));
}

}  // namespace
}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfstep::cpu {
HS_DISPATCH(Rotary)
}  // namespace halfstep::cpu
#endif
