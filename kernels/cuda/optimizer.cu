// The two passes over the flat buffers that end a step. A block takes one chunk.

#include <cmath>

#include "kernels/cuda/meter.cuh"

namespace halfstep::cuda {
namespace {

using kernels::Chunk;
using kernels::UpdateRule;

constexpr int kThreads = 256;

// Saying that a buffer is FP32 lets the compiler drop the other types' code.
__device__ Row ChunkOf(const Tensor& buffer, const Chunk& chunk, DType dtype = DType::kF32) {
  return {Tensor::Dense(buffer.At(0, chunk.begin), dtype, 1, chunk.size), 0};
}

__global__ void __launch_bounds__(kThreads)
    GradientStatistics(const kernels::GradientStatistics args) {
  const Chunk chunk = As<Chunk>(args.chunks.data)[blockIdx.x];
  const Row gradient = ChunkOf(args.gradient, chunk, args.gradient.dtype);
  float2 mine{};
  for (int at = static_cast<int>(threadIdx.x) * kPack; at < chunk.size; at += kThreads * kPack) {
    const Floats values = gradient.Load(at);
    HS_FOR_PACK (i) {
      const float value = values[i] * args.scale;
      mine = {mine.x + value * value, Peak{}(mine.y, value)};
    }
  }
  const float2 all = BlockReduce(mine, Plus{}, Peak{});
  if (threadIdx.x < 2)
    As<float>(args.out.At(blockIdx.x))[threadIdx.x] = threadIdx.x == 0 ? all.x : all.y;
}

// With what the host works out in double precision.
struct Update {
  kernels::OptimizerUpdate args;
  float rate;  // With Adam's first bias correction.
  float unbias;
  float momentum;
  float first_share;
  float second_share;
};

// One of the two FP16 values around `value`, the nearer more often, so that the mean is `value`.
__device__ float RoundStochastically(float value, uint32_t random) {
  // Subnormals share the lowest binade.
  const float binade = fmaxf(__uint_as_float(__float_as_uint(value) & 0x7f800000U), 0x1p-14F);
  const float spacing = binade * 0x1p-10F;
  return floorf(value / spacing + static_cast<float>(random >> 19) * 0x1p-13F) * spacing;
}

__device__ uint32_t StateTerm(int64_t place, float master, float first, float second) {
  return kernels::StateTerm(static_cast<uint32_t>(place), __float_as_uint(master),
                            __float_as_uint(first), __float_as_uint(second));
}

// Each warp adds its lanes' sums to the low half of `total`, with one atomic.
__device__ void AddToChecksum(uint32_t sum, const void* total) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  const size_t address = __cvta_generic_to_global(total);
  if (threadIdx.x % kWarp == 0)
    asm volatile("red.global.add.u32 [%0], %1;" ::"l"(address), "r"(sum));
}

template <DType kMaster>
__global__ void __launch_bounds__(kThreads) OptimizerUpdate(const Update update) {
  const kernels::OptimizerUpdate& args = update.args;
  const Chunk chunk = As<Chunk>(args.chunks.data)[blockIdx.x];
  const bool decoupled = args.rule == UpdateRule::kAdamW;
  const float shrink = decoupled ? args.learning_rate * chunk.rate_factor * chunk.weight_decay : 0;
  const float rate = update.rate * chunk.rate_factor;
  const uint64_t key = ChildKey(args.rounding_key, chunk.place());
  const float penalty = decoupled ? 0 : chunk.weight_decay;
  const Row masters = ChunkOf(args.master, chunk, kMaster);
  const Row firsts = ChunkOf(args.first_moment, chunk);
  const Row seconds = ChunkOf(args.second_moment, chunk);
  float peak = 0;
  uint32_t read = 0;
  uint32_t written = 0;
  for (int at = static_cast<int>(threadIdx.x) * kPack; at < chunk.size; at += kThreads * kPack) {
    const Floats gradients = ChunkOf(args.gradient, chunk, kMaster).Load(at);
    Floats master = masters.Load(at);
    Floats first = firsts.Load(at);
    Floats second = seconds.Load(at);
    HS_FOR_PACK (i) {
      // Elements past the chunk's end are zeros, which the update leaves as they are.
      const int64_t place = chunk.place() + at + i;
      read += StateTerm(place, master[i], first[i], second[i]);
      const float gradient = gradients[i] * args.gradient_scale + penalty * master[i];
      float denominator = 1;
      if (args.rule == UpdateRule::kSgd) {
        first[i] = update.momentum * first[i] + gradient;
      } else {
        first[i] += update.first_share * (gradient - first[i]);
        second[i] += update.second_share * (gradient * gradient - second[i]);
        denominator = sqrtf(second[i]) * update.unbias + args.epsilon;
      }
      const float updated = master[i] - (shrink * master[i] + rate * first[i] / denominator);
      peak = Peak{}(peak, updated);
      if (fabsf(updated) <= LargestOf(kMaster)) master[i] = updated;
      if (kMaster == DType::kF16)
        master[i] = RoundStochastically(master[i], ColumnBits(key, at + i));
      written += StateTerm(place, master[i], args.first_moment ? first[i] : 0, second[i]);
    }
    masters.Store(at, master);
    firsts.Store(at, first);
    seconds.Store(at, second);
    ChunkOf(args.weights, chunk, args.weights.dtype).Store(at, master);
  }
  if (args.checksums) {
    AddToChecksum(read, args.checksums.data);
    AddToChecksum(written, args.checksums.At(0, 1));
  }
  peak = BlockReduce({peak, 0}, Peak{}, Plus{}).x;
  if (threadIdx.x == 0) *As<float>(args.peaks.At(blockIdx.x)) = peak;
}

}  // namespace

void Run(const kernels::GradientStatistics& args, Stream& stream) {
  stream.Launch(&GradientStatistics, {static_cast<unsigned>(args.chunks.rows), kThreads}, args);
}

void Run(const kernels::OptimizerUpdate& args, Stream& stream) {
  const auto step = static_cast<double>(args.step);
  const double correction = args.rule == UpdateRule::kSgd ? 1 : 1 - std::pow(args.beta1, step);
  stream.Launch(args.master.dtype == DType::kF16 ? &OptimizerUpdate<DType::kF16>
                                                 : &OptimizerUpdate<DType::kF32>,
                {static_cast<unsigned>(args.chunks.rows), kThreads},
                Update{.args = args,
                       .rate = static_cast<float>(args.learning_rate / correction),
                       .unbias = static_cast<float>(1 / std::sqrt(1 - std::pow(args.beta2, step))),
                       .momentum = static_cast<float>(args.beta1),
                       .first_share = static_cast<float>(1 - args.beta1),
                       .second_share = static_cast<float>(1 - args.beta2)});
}

}  // namespace halfstep::cuda
