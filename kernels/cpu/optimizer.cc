// The two passes over the flat buffers that end a step. A task is one chunk.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/optimizer.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come before the other headers.

#include <atomic>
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

// Sums kernels::StateTerm over one chunk.
class StateChecksum {
 public:
  HWY_INLINE StateChecksum() : sums_(hn::Zero(kWords)) {}
  HWY_INLINE void Add(Words odd_places, Vector master, Vector first, Vector second) {
    const Words bits = hn::Xor(hn::BitCast(kWords, master),
                               hn::Xor(hn::RotateRight<11>(hn::BitCast(kWords, first)),
                                       hn::RotateRight<22>(hn::BitCast(kWords, second))));
    sums_ = hn::Add(sums_, hn::Mul(hn::Xor(bits, hn::ShiftRight<15>(bits)), odd_places));
  }
  HWY_INLINE void AddTo(int64_t* total) const {
    std::atomic_ref(*reinterpret_cast<uint32_t*>(total)) +=
        hn::GetLane(hn::SumOfLanes(kWords, sums_));
  }

 private:
  Words sums_;
};

// Runs the part that all rules share, and returns the chunk's peak. move(gradient, first, second)
// updates the moments, and returns what to take off the weight.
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
  const Row firsts = ChunkOf(args.first_moment, chunk);
  const Row seconds = ChunkOf(args.second_moment, chunk);
  const bool checks = static_cast<bool>(args.checksums);
  StateChecksum read;
  StateChecksum written;
  Peak peak;
  for (int64_t i = 0, end = chunk.size; i < end; i += kLanes) {
    const Vector old = masters.Load(i);
    Vector first = firsts ? firsts.Load(i) : Splat(0);
    Vector second = seconds ? seconds.Load(i) : Splat(0);
    // Lanes past the chunk's end hold zeros, which the update leaves as they are.
    const Words odd_places = hn::Add(
        hn::Add(lanes, lanes), hn::Set(kWords, static_cast<uint32_t>(2 * (chunk.place() + i) + 1)));
    if (checks) read.Add(odd_places, old, first, second);
    const Vector gradient = hn::MulAdd(penalty, old, hn::Mul(gradients.Load(i), scale));
    Vector updated = hn::Sub(old, hn::MulAdd(shrink, old, move(gradient, first, second)));
    peak.Note(updated);
    updated = hn::IfThenElse(hn::Le(hn::Abs(updated), largest), updated, old);
    if (masters.dtype() == DType::kF16) {
      const Words columns = hn::Add(lanes, hn::Set(kWords, static_cast<uint32_t>(i)));
      updated = RoundStochastically(updated, RandomBits(low, high, columns));
    }
    masters.Store(i, updated);
    if (firsts) firsts.Store(i, first);
    if (seconds) seconds.Store(i, second);
    if (weights) weights.Store(i, updated);
    if (checks) written.Add(odd_places, updated, first, second);
  }
  if (checks) {
    read.AddTo(args.checksums.RowAs<int64_t>());
    written.AddTo(args.checksums.RowAs<int64_t>() + 1);
  }
  return peak.value();
}

float UpdateWithSgd(const kernels::OptimizerUpdate& args, const Chunk& chunk) {
  const Vector momentum = SplatRounded(args.beta1);
  const Vector rate = Splat(args.learning_rate * chunk.rate_factor);
  return UpdateChunk(args, chunk,
                     [&](Vector gradient, Vector& velocity, Vector& /*second*/) HWY_ATTR {
                       if (!args.first_moment) return hn::Mul(rate, gradient);
                       velocity = hn::MulAdd(momentum, velocity, gradient);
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
  return UpdateChunk(args, chunk, [&](Vector gradient, Vector& first, Vector& second) HWY_ATTR {
    first = hn::MulAdd(first_share, hn::Sub(gradient, first), first);
    second = hn::MulAdd(second_share, hn::MulSub(gradient, gradient, second), second);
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
