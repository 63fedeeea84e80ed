// Flash attention's backward pass. It is two kernels, one for the queries and one for the keys and
// values. That computes the scores twice, but needs no atomics, so the bits repeat.
#pragma once

#include "kernels/cuda/flash_head.cuh"

namespace halfstep::cuda {

template <typename Tiling>
struct QueryGradientTiles {
  Tiling::OwnTile query;
  Tiling::OwnTile out_gradient;
  Tiling::StreamedTile key[Tiling::kBuffers];
  Tiling::StreamedTile value[Tiling::kBuffers];
};

template <typename Tiling>
struct KeyGradientTiles {
  Tiling::OwnTile key;
  Tiling::OwnTile value;
  Tiling::StreamedTile query[Tiling::kBuffers];
  Tiling::StreamedTile out_gradient[Tiling::kBuffers];
  // One for each streamed query.
  uint64_t dropout_key[Tiling::kBuffers][Tiling::kStreamedRows];
  float log_sum_exp[Tiling::kBuffers][Tiling::kStreamedRows];
  float expected[Tiling::kBuffers][Tiling::kStreamedRows];
};

// The dot product of a query's output and its gradient, shared among the four lanes that have it.
__device__ inline float ExpectedOf(const Strip& out, const Strip& out_gradient, int query,
                                   PeakMeter& meter) {
  float sum = 0;
#pragma unroll 1
  for (int column = static_cast<int>(threadIdx.x % 4) * kPack; column < out.columns;
       column += 4 * kPack) {
    const Floats a = out.RowAt(query).Load(column);
    const Floats b = out_gradient.RowAt(query).Load(column);
    HS_FOR_PACK (i) sum += a[i] * b[i];
    meter.Note(b);
  }
  return WarpReduce<4>(sum, Plus{});
}

template <typename Tiling>
__device__ void QueryGradient(const AttentionGradients& gradients) {
  using Place = Tiling::Place;
  const kernels::AttentionBackward& args = gradients.args;
  const kernels::Attention& forward = args.forward;
  const FlashHead<Tiling> head(forward, Side::kQueries);
  if (head.first >= head.queries) return;
  auto& tiles = SharedTiles<QueryGradientTiles<Tiling>>();
  tiles.query.BeginCopy(head.OfQueries(forward.query), head.first);
  tiles.out_gradient.BeginCopy(head.OfQueries(args.out_gradient), head.first);
  const float gain = forward.dropout.gain();
  uint64_t dropout_keys[2];
  float log_sum_exp[2];
  float expected[2];
  PeakMeter incoming_meter;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = head.PositionOf(half);
    dropout_keys[half] = head.DropoutKeyOf(forward.dropout, query);
    log_sum_exp[half] = query < head.queries ? head.LogSumExp(forward, query) * kLog2E : 0;
    expected[half] = ExpectedOf(head.OfQueries(forward.out), head.OfQueries(args.out_gradient),
                                query, incoming_meter);
    if (Place::LeadsRow() && query < head.queries) head.Expected(gradients, query) = expected[half];
  }
  incoming_meter.Publish(args.incoming_monitor);

  typename Tiling::Sums sums;
  Meter meter(args.monitor);
  const auto begin_copy = [&](int first_key, int buffer) {
    tiles.key[buffer].BeginCopy(head.OfKeys(forward.key), first_key);
    tiles.value[buffer].BeginCopy(head.OfKeys(forward.value), first_key);
  };
  const auto add_tile = [&](int first_key, int buffer) {
    if (head.HidesFromWarp(forward.causal, first_key)) return;
    auto scores = Pair(tiles.query, tiles.key[buffer]);
    auto slopes = Pair(tiles.out_gradient, tiles.value[buffer]);
    head.ScaleAndMask(forward, first_key, scores);
    if (forward.dropout.active()) {
      slopes.ForEach([&](int half, int column, float& slope) {
        slope *= DropoutFactor(forward.dropout, gain, dropout_keys[half], first_key + column);
      });
    }
    scores.ForEach(slopes, [&](int half, int /*column*/, float score, float& slope) {
      slope = Probability(score, log_sum_exp[half]) * (slope - expected[half]);
      meter.NotePeak(slope);
    });
    AddWeighted(sums, slopes, tiles.key[buffer], Place::FirstColumn(), forward.key.dtype);
  };
  StreamTiles<Tiling>(0, head.VisibleKeys(forward.causal), begin_copy, add_tile);
  sums.ForEach([&](int half, int /*column*/, float& sum) {
    const bool sees_one_key = head.keys == 1 || (forward.causal && head.PositionOf(half) == 0);
    sum = sees_one_key ? 0 : sum * forward.scale;
  });
  tiles.query.Write(sums, head.OfQueries(args.query_gradient), head.first, meter);
  meter.Publish();
}

// Here scores are transposed: a row is a key, and a column a query.
template <typename Tiling>
__device__ void KeyGradients(const AttentionGradients& gradients) {
  using Place = Tiling::Place;
  const kernels::AttentionBackward& args = gradients.args;
  const kernels::Attention& forward = args.forward;
  FlashHead<Tiling> head(forward, Side::kKeys);
  if (head.first >= head.keys) return;
  auto& tiles = SharedTiles<KeyGradientTiles<Tiling>>();
  tiles.key.BeginCopy(head.OfKeys(forward.key), head.first);
  tiles.value.BeginCopy(head.OfKeys(forward.value), head.first);
  const float gain = forward.dropout.gain();
  const float scale = forward.scale * kLog2E;
  typename Tiling::Sums key_sums;
  typename Tiling::Sums value_sums;

  const auto begin_copy = [&](int first_query, int buffer) {
    tiles.query[buffer].BeginCopy(head.OfQueries(forward.query), first_query);
    tiles.out_gradient[buffer].BeginCopy(head.OfQueries(args.out_gradient), first_query);
    if (threadIdx.x >= Tiling::kStreamedRows) return;
    const int query = first_query + static_cast<int>(threadIdx.x);
    // Infinity gives a query that does not exist no weight.
    tiles.log_sum_exp[buffer][threadIdx.x] =
        query < head.queries ? head.LogSumExp(forward, query) * kLog2E : INFINITY;
    tiles.expected[buffer][threadIdx.x] =
        query < head.queries ? head.Expected(gradients, query) : 0;
    tiles.dropout_key[buffer][threadIdx.x] = head.DropoutKeyOf(forward.dropout, query);
  };
  const auto add_tile = [&](int first_query, int buffer) {
    if (forward.causal && first_query + Tiling::kStreamedRows <= head.WarpPosition()) return;
    auto weights = Pair(tiles.key, tiles.query[buffer]);
    auto slopes = Pair(tiles.value, tiles.out_gradient[buffer]);
    weights.ForEach([&](int /*half*/, int column, float& score) {
      score = Probability(score * scale, tiles.log_sum_exp[buffer][column]);
    });
    if (forward.causal && first_query < head.first + Tiling::kOwnRows) {
      weights.ForEach([&](int half, int column, float& weight) {
        if (head.PositionOf(half) > first_query + column) weight = 0;
      });
    }
    const auto differentiate = [&](auto kept_of) {
      weights.ForEach(slopes, [&](int half, int column, float& weight, float& slope) {
        const float kept = kept_of(half, column);
        slope = weight * (slope * kept - tiles.expected[buffer][column]);
        weight *= kept;
      });
    };
    if (forward.dropout.active()) {
      differentiate([&](int half, int column) {
        return DropoutFactor(forward.dropout, gain, tiles.dropout_key[buffer][column],
                             head.PositionOf(half));
      });
    } else {
      differentiate([](int /*half*/, int /*column*/) { return 1.0F; });
    }
    const DType dtype = forward.query.dtype;
    AddWeighted(value_sums, weights, tiles.out_gradient[buffer], Place::FirstColumn(), dtype);
    AddWeighted(key_sums, slopes, tiles.query[buffer], Place::FirstColumn(), dtype);
  };
#pragma unroll 1
  for (; head.index != (head.key_index + 1) * GroupSize(forward); ++head.index)
    StreamTiles<Tiling>(forward.causal ? head.first : 0, head.queries, begin_copy, add_tile);
  key_sums.ForEach([&](int /*half*/, int /*column*/, float& sum) { sum *= forward.scale; });
  Meter meter(args.monitor);
  tiles.key.Write(key_sums, head.OfKeys(args.key_gradient), head.first, meter);
  tiles.value.Write(value_sums, head.OfKeys(args.value_gradient), head.first, meter);
  meter.Publish();
}

}  // namespace halfstep::cuda
