// Attention for heads that are too wide for the tiles of attention.cu.
//
// A warp takes one query, or one key. It goes through the other side 32 rows at a time: each lane
// works out the coefficient of one row, and then all lanes add those rows up, some features each.

#include "kernels/cuda/heads.cuh"

namespace halfstep::cuda {
namespace {

constexpr int kWarps = 4;
// A wider head takes more blocks, each of which computes the scores again.
constexpr int kFeaturesPerLane = 4;
constexpr int kFeaturesPerBlock = kFeaturesPerLane * kWarp;

__device__ int Lane() { return static_cast<int>(threadIdx.x % kWarp); }

class PlainHead : public Head {
 public:
  __device__ PlainHead(const kernels::Attention& args, Side side)
      : Head(args, side, kWarps, false),
        position(first + static_cast<int>(threadIdx.x / kWarp)),
        args_(args) {}

  __device__ Row OfQuery(const Tensor& tensor, int query) const {
    return Slice(tensor, query_row + query, index);
  }
  __device__ Row OfKey(const Tensor& tensor, int key) const {
    return Slice(tensor, key_row + key, key_index);
  }
  // Returns the query head that is `later` places further on in the same group.
  __device__ PlainHead Sibling(int later) const {
    PlainHead sibling = *this;
    sibling.index += later;
    return sibling;
  }
  __device__ int VisibleKeys() const { return args_.causal ? min(keys, position + 1) : keys; }

  __device__ float Dot(const Row& left, const Row& right) const {
    float sum = 0;
#pragma unroll 1
    for (int feature = 0; feature < size; feature += kPack) {
      const Floats a = left.Load(feature);
      const Floats b = right.Load(feature);
      HS_FOR_PACK (i) sum += a[i] * b[i];
    }
    return sum;
  }

  // Always rounded: fused with a subtraction, it could exceed its own maximum.
  __device__ float Score(int query, int key) const {
    return __fmul_rn(args_.scale, Dot(OfQuery(args_.query, query), OfKey(args_.key, key)));
  }

  __device__ float Kept(int query, int key) const {
    return DropoutFactor(args_.dropout, args_.dropout.gain(),
                         DropoutKey(args_.dropout, query_row + query, index), key);
  }

  // out = scale * the sum over `others` of coefficient(other) * row_of(other)
  template <typename Coefficient, typename RowOf>
  __device__ void Combine(Range others, Coefficient coefficient, RowOf row_of, float scale,
                          const Row& out, Meter& meter) const {
    const int first_feature = static_cast<int>(blockIdx.y) * kFeaturesPerBlock + Lane();
    float sums[kFeaturesPerLane] = {};
    for (auto base = static_cast<int>(others.begin); base < others.end; base += kWarp) {
      const int count = min(kWarp, static_cast<int>(others.end) - base);
      const float mine =
          Lane() < count ? RoundTo(args_.value.dtype, coefficient(base + Lane())) : 0;
#pragma unroll 1
      for (int j = 0; j < count; ++j) {
        const float weight = __shfl_sync(kAllLanes, mine, j);
        const Row row = row_of(base + j);
#pragma unroll
        for (int f = 0; f < kFeaturesPerLane; ++f) {
          if (first_feature + f * kWarp < size)
            sums[f] += weight * row.Get(first_feature + f * kWarp);
        }
      }
    }
#pragma unroll
    for (int f = 0; f < kFeaturesPerLane; ++f) {
      if (first_feature + f * kWarp >= size) continue;
      out.Set(first_feature + f * kWarp, scale * sums[f]);
      meter.Note(out.dtype(), scale * sums[f]);
    }
  }

  const int position;  // Of this warp's query or key.

 private:
  __device__ Row Slice(const Tensor& tensor, int row, int head) const {
    return {Tensor::Dense(tensor.At(row, int64_t{head} * size), tensor.dtype, 1, size), 0};
  }

  const kernels::Attention& args_;
};

__global__ void __launch_bounds__(kWarps* kWarp, 4)
    PlainForward(const __grid_constant__ kernels::Attention args) {
  const PlainHead head(args, Side::kQueries);
  const int query = head.position;
  if (query >= head.queries) return;
  float maximum = -INFINITY;
  float total = 0;
  for (int key = Lane(); key < head.VisibleKeys(); key += kWarp) {
    const float score = head.Score(query, key);
    const float next = fmaxf(maximum, score);
    total = total * __expf(maximum - next) + __expf(score - next);
    maximum = next;
  }
  const float largest = WarpReduce(maximum, Larger{});
  total = WarpReduce(total * __expf(maximum - largest), Plus{});
  if (Lane() == 0 && blockIdx.y == 0) head.LogSumExp(args, query) = largest + logf(total);
  const kernels::TensorMonitor none;
  Meter unread(none);
  head.Combine(
      {0, head.VisibleKeys()},
      [&](int key) { return __expf(head.Score(query, key) - largest) * head.Kept(query, key); },
      [&](int key) { return head.OfKey(args.value, key); }, 1 / total,
      head.OfQuery(args.out, query), unread);
}

__device__ float Probability(const PlainHead& head, const kernels::Attention& forward, int query,
                             int key) {
  return __expf(head.Score(query, key) - head.LogSumExp(forward, query));
}

__device__ float ScoreGradient(const PlainHead& head, const kernels::AttentionBackward& args,
                               int query, int key, float expected) {
  const float weight_gradient =
      head.Dot(head.OfQuery(args.out_gradient, query), head.OfKey(args.forward.value, key));
  return Probability(head, args.forward, query, key) *
         (weight_gradient * head.Kept(query, key) - expected);
}

__global__ void __launch_bounds__(kWarps* kWarp, 4)
    PlainQueryGradient(const __grid_constant__ AttentionGradients gradients) {
  const kernels::AttentionBackward& args = gradients.args;
  const PlainHead head(args.forward, Side::kQueries);
  const int query = head.position;
  if (query >= head.queries) return;
  const float expected =
      head.Dot(head.OfQuery(args.out_gradient, query), head.OfQuery(args.forward.out, query));
  if (Lane() == 0 && blockIdx.y == 0) head.Expected(gradients, query) = expected;
  Meter meter(args.monitor);
  head.Combine(
      {0, head.VisibleKeys()},
      [&](int key) {
        const float gradient = ScoreGradient(head, args, query, key, expected);
        meter.NotePeak(gradient);
        return gradient;
      },
      [&](int key) { return head.OfKey(args.forward.key, key); },
      head.VisibleKeys() == 1 ? 0 : args.forward.scale, head.OfQuery(args.query_gradient, query),
      meter);
  meter.Publish();
}

__global__ void __launch_bounds__(kWarps* kWarp, 4)
    PlainKeyGradients(const __grid_constant__ AttentionGradients gradients) {
  const kernels::AttentionBackward& args = gradients.args;
  const PlainHead head(args.forward, Side::kKeys);
  const int key = head.position;
  if (key >= head.keys) return;
  // A pair is one query of one head in the group.
  const int group = GroupSize(args.forward);
  const int first_pair = args.forward.causal ? key * group : 0;
  const int pair_count = head.queries * group;
  const Range pairs{first_pair, pair_count};
  Meter meter(args.monitor);
  head.Combine(
      pairs,
      [&](int pair) {
        const PlainHead own = head.Sibling(pair % group);
        return Probability(own, args.forward, pair / group, key) * own.Kept(pair / group, key);
      },
      [&](int pair) { return head.Sibling(pair % group).OfQuery(args.out_gradient, pair / group); },
      1, head.OfKey(args.value_gradient, key), meter);
  head.Combine(
      pairs,
      [&](int pair) {
        const PlainHead own = head.Sibling(pair % group);
        return ScoreGradient(own, args, pair / group, key, own.Expected(gradients, pair / group));
      },
      [&](int pair) {
        return head.Sibling(pair % group).OfQuery(args.forward.query, pair / group);
      },
      args.forward.scale, head.OfKey(args.key_gradient, key), meter);
  meter.Publish();
}

Stream::Grid GridFor(const kernels::Attention& args, Side side) {
  return {{BlocksFor(args, side, kWarps),
           static_cast<unsigned>(CeilDiv(args.head_size(), kFeaturesPerBlock))},
          kWarps * kWarp};
}

}  // namespace

void RunPlainly(const kernels::Attention& args, Stream& stream) {
  stream.Launch(&PlainForward, GridFor(args, Side::kQueries), args);
}

void RunPlainly(const kernels::AttentionBackward& args, float* expected, Stream& stream) {
  const kernels::Attention& forward = args.forward;
  const AttentionGradients gradients{args, expected};
  if (args.incoming_monitor)
    Run(kernels::Measure{args.out_gradient, args.incoming_monitor}, stream);
  stream.Launch(&PlainQueryGradient, GridFor(forward, Side::kQueries), gradients);
  stream.Launch(&PlainKeyGradients, GridFor(forward, Side::kKeys), gradients);
}

}  // namespace halfstep::cuda
