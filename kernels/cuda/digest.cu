// Neighbouring threads take neighbouring words, and each warp adds its sum with one atomic.

#include "kernels/cuda/rows.cuh"

namespace halfstep::cuda {
namespace {

constexpr int kWordsPerThread = 64;
constexpr int64_t kBlockWords = int64_t{kPackThreads} * kWordsPerThread;

__global__ void __launch_bounds__(kPackThreads) Digest(const kernels::Digest args) {
  const int64_t end = min(args.words.columns, (blockIdx.x + 1) * kBlockWords);
  uint64_t sum = 0;
  for (int64_t at = blockIdx.x * kBlockWords + threadIdx.x; at < end; at += kPackThreads)
    sum += args.Term(at, As<uint64_t>(args.words.data)[at]);
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  const size_t address = __cvta_generic_to_global(args.sum.data);
  if (threadIdx.x % kWarp == 0)
    asm volatile("red.global.add.u64 [%0], %1;" ::"l"(address), "l"(sum));
}

}  // namespace

void Run(const kernels::Digest& args, Stream& stream) {
  stream.Launch(&Digest,
                {static_cast<unsigned>(CeilDiv(args.words.columns, kBlockWords)), kPackThreads},
                args);
}

}  // namespace halfstep::cuda
