// The two passes over the flat buffers that end a step. A task is one chunk.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/optimizer.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come before the other headers.

#include <cmath>

#include "kernels/cpu/entry_points.h"
#include "kernels/cpu/math-inl.h"
#include "kernels/cpu/meter-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfstep::cpu::HWY_NAMESPACE {
namespace {

using kernels::Chunk;
using kernels::UpdateRule;

Row ChunkOf(const Tensor& buffer, const Chunk& chunk) {
  return {buffer.Columns({chunk.begin, chunk.begin + chunk.size}), 0};
}

void RunGradientStatistics(const kernels::GradientStatistics& args, ThreadPool& pool) {
  pool.Run(args.chunks.rows, [&](int64_t index, Scratch& /*scratch*/) HWY_ATTR {
    const Chunk chunk = *args.chunks.RowAs<Chunk>(index);
    const Row gradient = ChunkOf(args.gradient, chunk);
    const Vector scale = Splat(args.scale);
    // Two sums, so that one multiply-add does not wait for the last.
    Vector even = Splat(0);
    Vector odd = Splat(0);
    Peak peak;
    for (int64_t i = 0; i < chunk.size; i += 2 * kLanes) {
      const Vector first = hn::Mul(gradient.Load(i), scale);
      const Vector second = hn::Mul(gradient.Load(i + kLanes), scale);
      even = hn::MulAdd(first, first, even);
      odd = hn::MulAdd(second, second, odd);
      peak.Note(first);
      peak.Note(second);
    }
    auto* out = args.out.RowAs<float>(index);
    out[0] = SumOf(hn::Add(even, odd));
    out[1] = peak.value();
  });
}

HWY_INLINE Vector SplatRounded(double value) { return Splat(static_cast<float>(value)); }

// One of the two FP16 values around `value`, the nearer more often, so that the mean is `value`.
HWY_INLINE Vector RoundStochastically(Vector value, Words random) {
  const Vector binade =
      hn::Max(hn::And(value, Splat(kInfinity)), Splat(0x1p-14F));  // Subnormals share the lowest.
  const Vector spacing = hn::Mul(binade, Splat(0x1p-10F));
  const Vector draw = hn::Mul(
      hn::ConvertTo(kFloats, hn::BitCast(kIntegers, hn::ShiftRight<19>(random))), Splat(0x1p-13F));
  return hn::Mul(hn::Floor(hn::Add(hn::Div(value, spacing), draw)), spacing);
}

// Runs the part that all rules share, and returns the chunk's peak. move(i, gradient) updates the
// moments at i, and returns what to take off the weight.
template <typename Move>
HWY_INLINE float UpdateChunk(const kernels::OptimizerUpdate& args, const Chunk& chunk,
                             const Move& move) {
  const bool decoupled = args.rule == UpdateRule::kAdamW;
  const Vector shrink =
      Splat(decoupled ? args.learning_rate * chunk.rate_factor * chunk.weight_decay : 0);
  const Vector penalty = Splat(decoupled ? 0 : chunk.weight_decay);
  const Vector scale = Splat(args.gradient_scale);
  const Row gradients = ChunkOf(args.gradient, chunk);
  const Row masters = ChunkOf(args.master, chunk);
  const Row weights = ChunkOf(args.weights, chunk);
  const Vector largest = Splat(LargestOf(masters.dtype()));
  const uint64_t key = ChildKey(args.rounding_key, chunk.place());
  const Words low = hn::Set(kWords, static_cast<uint32_t>(key));
  const Words high = hn::Set(kWords, static_cast<uint32_t>(key >> 32));
  const Words lanes = hn::Iota(kWords, 0);
  Peak peak;
  for (int64_t i = 0, end = chunk.size; i < end; i += kLanes) {
    const Vector old = masters.Load(i);
    const Vector gradient = hn::MulAdd(penalty, old, hn::Mul(gradients.Load(i), scale));
    Vector updated = hn::Sub(old, hn::MulAdd(shrink, old, move(i, gradient)));
    peak.Note(updated);
    updated = hn::IfThenElse(hn::Le(hn::Abs(updated), largest), updated, old);
    if (masters.dtype() == DType::kF16) {
      const Words columns = hn::Add(lanes, hn::Set(kWords, static_cast<uint32_t>(i)));
      updated = RoundStochastically(updated, RandomBits(low, high, columns));
    }
    masters.Store(i, updated);
    if (weights) weights.Store(i, updated);
  }
  return peak.value();
}

float UpdateWithSgd(const kernels::OptimizerUpdate& args, const Chunk& chunk) {
  const Row velocities = ChunkOf(args.first_moment, chunk);
  const Vector momentum = SplatRounded(args.beta1);
  const Vector rate = Splat(args.learning_rate * chunk.rate_factor);
  return UpdateChunk(args, chunk, [&](int64_t i, Vector gradient) HWY_ATTR {
    if (!velocities) return hn::Mul(rate, gradient);
    const Vector velocity = hn::MulAdd(momentum, velocities.Load(i), gradient);
    velocities.Store(i, velocity);
    return hn::Mul(rate, velocity);
  });
}

float UpdateWithAdam(const kernels::OptimizerUpdate& args, const Chunk& chunk) {
  const auto step = static_cast<double>(args.step);
  const Vector rate =
      SplatRounded(args.learning_rate * chunk.rate_factor / (1 - std::pow(args.beta1, step)));
  const Vector unbias = SplatRounded(1 / std::sqrt(1 - std::pow(args.beta2, step)));
  const Vector first_share = SplatRounded(1 - args.beta1);
  const Vector second_share = SplatRounded(1 - args.beta2);
  const Vector epsilon = Splat(args.epsilon);
  const Row firsts = ChunkOf(args.first_moment, chunk);
  const Row seconds = ChunkOf(args.second_moment, chunk);
  return UpdateChunk(args, chunk, [&](int64_t i, Vector gradient) HWY_ATTR {
    Vector first = firsts.Load(i);
    Vector second = seconds.Load(i);
    first = hn::MulAdd(first_share, hn::Sub(gradient, first), first);
    second = hn::MulAdd(second_share, hn::MulSub(gradient, gradient, second), second);
    firsts.Store(i, first);
    seconds.Store(i, second);
    return hn::Div(hn::Mul(rate, first), hn::MulAdd(hn::Sqrt(second), unbias, epsilon));
  });
}

void RunOptimizerUpdate(const kernels::OptimizerUpdate& args, ThreadPool& pool) {
  pool.Run(args.chunks.rows, [&](int64_t index, Scratch& /*scratch*/) HWY_ATTR {
    const Chunk chunk = *args.chunks.RowAs<Chunk>(index);
    *args.peaks.RowAs<float>(index) =
        args.rule == UpdateRule::kSgd ? UpdateWithSgd(args, chunk) : UpdateWithAdam(args, chunk);
  });
}

}  // namespace
}  // namespace halfstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfstep::cpu {
HS_DISPATCH(GradientStatistics)
HS_DISPATCH(OptimizerUpdate)
}  // namespace halfstep::cpu
#endif
