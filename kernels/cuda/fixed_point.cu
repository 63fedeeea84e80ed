// To and from the integers of an exact sum. Neighbouring threads take neighbouring elements.

#include "kernels/cuda/meter.cuh"

namespace halfstep::cuda {
namespace {

constexpr int64_t kBlockElements = int64_t{kPackThreads} * kPack;

template <typename Body>
__device__ void ForThisThreadsElements(int64_t size, Body body) {
  const int64_t first = blockIdx.x * kBlockElements + threadIdx.x;
  HS_FOR_PACK (i)
    if (const int64_t at = first + int64_t{i} * kPackThreads; at < size) body(at);
}

__global__ void __launch_bounds__(kPackThreads) FixedPointAdd(const kernels::FixedPointAdd args) {
  Meter meter(args.monitor);
  ForThisThreadsElements(args.x.columns, [&](int64_t at) {
    const float value = As<float>(args.x.data)[at] * args.scale;
    int64_t& sum = As<int64_t>(args.sums.data)[at];
    meter.NotePeak(value);
    sum = (args.accumulate ? sum : 0) +
          __float2ll_rn(fabsf(value) <= args.limit ? value * (1 / kernels::kFixedPointUnit) : 0);
  });
  meter.Publish();
}

__global__ void __launch_bounds__(kPackThreads) FixedPointRead(const kernels::FixedPointRead args) {
  ForThisThreadsElements(args.out.columns, [&](int64_t at) {
    As<float>(args.out.data)[at] =
        static_cast<float>(As<int64_t>(args.sums.data)[at]) * kernels::kFixedPointUnit * args.scale;
  });
}

Stream::Grid GridOver(const Tensor& row) {
  return {static_cast<unsigned>(CeilDiv(row.columns, kBlockElements)), kPackThreads};
}

}  // namespace

void Run(const kernels::FixedPointAdd& args, Stream& stream) {
  stream.Launch(&FixedPointAdd, GridOver(args.x), args);
}
void Run(const kernels::FixedPointRead& args, Stream& stream) {
  stream.Launch(&FixedPointRead, GridOver(args.out), args);
}

}  // namespace halfstep::cuda
