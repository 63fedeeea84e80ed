// Softmax cross-entropy with its gradient, in one visit to each row.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/cross_entropy.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come before the other headers.

#include <cmath>

#include "common/status.h"
#include "kernels/cpu/entry_points.h"
#include "kernels/cpu/math-inl.h"
#include "kernels/cpu/meter-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {
namespace {

// Widens a row of logits into `work`, padded with minus infinity, and returns the largest.
float LoadLogits(const Row& logits, int64_t classes, float* work) {
  Vector maximum = Splat(-kInfinity);
  for (int64_t c = 0; c < classes; c += kLanes) {
    Vector logit = logits.Load(c);
    if (c + kLanes > classes)
      logit = hn::IfThenElse(FirstLanes(classes - c), logit, Splat(-kInfinity));
    maximum = hn::Max(maximum, logit);
    Store(logit, work + c);
  }
  return MaxOf(maximum);
}

// Replaces each value by exp(value - maximum), and returns their sum. It sums in blocks, or a large
// vocabulary's many small terms would vanish beside its few large ones.
float Exponentiate(float* work, int64_t count, float maximum) {
  constexpr int64_t kBlock = 16 * kLanes;
  Vector total = Splat(0);
  for (int64_t first = 0; first < count; first += kBlock) {
    Vector sum = Splat(0);
    for (int64_t c = first; c < std::min(count, first + kBlock); c += kLanes) {
      const Vector weight = Exp(hn::Sub(Load(work + c), Splat(maximum)));
      sum = hn::Add(sum, weight);
      Store(weight, work + c);
    }
    total = hn::Add(total, sum);
  }
  return SumOf(total);
}

// The mean of the logits less `origin`.
float MeanAbove(const float* work, int64_t classes, float origin) {
  Vector sum = Splat(0);
  for (int64_t c = 0; c < classes; c += kLanes)
    sum = hn::Add(
        sum, hn::IfThenElseZero(FirstLanes(classes - c), hn::Sub(Load(work + c), Splat(origin))));
  return SumOf(sum) / static_cast<float>(classes);
}

void ScoreRow(const kernels::CrossEntropy& args, int64_t row, float* work) {
  const int64_t classes = args.logits.columns;
  const int32_t target = args.targets.RowAs<int32_t>()[row];
  const Row gradient(args.gradient, row);
  auto* results = args.results.RowAs<float>(row);
  if (target == kernels::kIgnoredTarget) {
    results[0] = results[1] = 0;
    for (int64_t c = 0; gradient && c < classes; c += kLanes) gradient.Store(c, Splat(0));
    return;
  }
  HS_CHECK(target >= 0 && target < classes);

  const float maximum = LoadLogits(Row(args.logits, row), classes, work);
  const float shortfall = maximum - work[target];
  results[1] = shortfall == 0 && std::find(work, work + target, maximum) == work + target ? 1 : 0;
  const float relief =
      args.smoothing > 0 ? args.smoothing * MeanAbove(work, classes, work[target]) : 0;
  // The other classes are summed apart, since 1 - p would cancel when the model is sure and right.
  work[target] = -kInfinity;
  const float others = Exponentiate(work, classes, maximum);
  const float total = others + std::exp(-shortfall);
  results[0] = std::log(total) + shortfall - relief;
  if (!gradient) return;

  work[target] = args.smoothing * total - others;
  const Vector even = Splat(args.gradient_scale * args.smoothing / static_cast<float>(classes));
  const Vector scale = Splat(args.gradient_scale / total);
  Meter meter(args.monitor);
  for (int64_t c = 0; c < classes; c += kLanes)
    meter.Store(gradient, c, hn::MulSub(Load(work + c), scale, even));
}

void RunCrossEntropy(const kernels::CrossEntropy& args, ThreadPool& pool) {
  const int64_t tasks = CeilDiv(args.logits.rows, RowsPerTask(args.logits));
  pool.Run(tasks, [&](int64_t task, Scratch& scratch) HWY_ATTR {
    float* work = scratch.Floats(RoundUp(args.logits.columns, kLanes));
    const Range rows = Share(args.logits.rows, tasks, task);
    for (int64_t row = rows.begin; row < rows.end; ++row) ScoreRow(args, row, work);
  });
}

}  // namespace
}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfstep::cpu {
HS_DISPATCH(CrossEntropy)
}  // namespace halfstep::cpu
#endif
