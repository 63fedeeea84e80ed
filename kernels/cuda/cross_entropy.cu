// Softmax cross-entropy with its gradient. A block takes one row, and reads it twice: once for the
// maximum and the sum together, and once, mostly from cache, for the gradient.

#include "kernels/cuda/meter.cuh"

namespace halfstep::cuda {
namespace {

// Two such blocks fit a multiprocessor, so one reads while the other waits at a barrier. With more,
// the rows under way would not stay in the second-level cache for their second reading.
constexpr int kThreads = 768;

// Over the classes other than the target, since 1 - p would cancel when the model is sure and
// right.
struct Others {
  float maximum;    // Of all classes.
  float sum = 0;    // Of exp(logit - maximum).
  float ahead = 0;  // 1 if any comes before the target in a ranking.
  float above = 0;  // The sum of the logits less the target's.
};

__device__ Others ScanOthers(const Row& logits, int classes, int target, float target_logit) {
  Others mine{target_logit};
  for (int column = static_cast<int>(threadIdx.x) * kPack; column < classes;
       column += static_cast<int>(blockDim.x) * kPack) {
    Floats x = logits.Load(column);
    float maximum = mine.maximum;
    HS_FOR_PACK (i) {
      if (column + i < classes) mine.above += x[i] - target_logit;
      if (column + i >= classes || column + i == target) x[i] = -INFINITY;
      if (x[i] > target_logit || (x[i] == target_logit && column + i < target)) mine.ahead = 1;
      maximum = fmaxf(maximum, x[i]);
    }
    mine.sum *= __expf(mine.maximum - maximum);
    HS_FOR_PACK (i) mine.sum += __expf(x[i] - maximum);
    mine.maximum = maximum;
  }
  const float2 largest =
      BlockReduce({mine.maximum, mine.ahead}, Larger{}, Larger{}, {-INFINITY, 0});
  const float2 sums =
      BlockReduce({mine.sum * __expf(mine.maximum - largest.x), mine.above}, Plus{}, Plus{});
  return {largest.x, sums.x, largest.y, sums.y};
}

__global__ void __launch_bounds__(kThreads, kCompilesForTuring ? 1 : 2)
    CrossEntropy(const kernels::CrossEntropy args) {
  const auto classes = static_cast<int>(args.logits.columns);
  const int32_t target = As<int32_t>(args.targets.data)[blockIdx.x];
  const bool counts = target != kernels::kIgnoredTarget;
  const Row logits(args.logits, blockIdx.x);
  const float target_logit = counts ? logits.Get(target) : 0;
  // Its barriers also keep the target's logit from being overwritten before all have read it.
  const Others others = counts ? ScanOthers(logits, classes, target, target_logit) : Others{};
  const float total = others.sum + __expf(target_logit - others.maximum);
  if (threadIdx.x == 0) {
    float* results = As<float>(args.results.At(blockIdx.x));
    const float relief =
        args.smoothing > 0 ? args.smoothing * others.above / static_cast<float>(classes) : 0;
    results[0] = counts ? logf(total) + (others.maximum - target_logit) - relief : 0;
    results[1] = counts ? 1 - others.ahead : 0;
  }
  if (!args.gradient) return;
  const float scale = args.gradient_scale / total;
  const float even = args.gradient_scale * args.smoothing / static_cast<float>(classes);
  const float own = args.smoothing * total - others.sum;
  Meter meter(args.monitor);
  for (int column = static_cast<int>(threadIdx.x) * kPack; column < classes;
       column += static_cast<int>(blockDim.x) * kPack) {
    Floats x;
    if (counts) {
      x = logits.Load(column);
      HS_FOR_PACK (i)
        x[i] = scale * (column + i == target ? own : __expf(x[i] - others.maximum)) - even;
    }
    meter.Store(Row(args.gradient, blockIdx.x), column, x);
  }
  meter.Publish();
}

}  // namespace

void Run(const kernels::CrossEntropy& args, Stream& stream) {
  stream.Launch(
      &CrossEntropy,
      {static_cast<unsigned>(args.logits.rows), ThreadsForRow(args.logits.columns, kThreads)},
      args);
}

}  // namespace halfstep::cuda
