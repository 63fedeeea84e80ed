// Flash attention's forward pass, for one block of queries.
#pragma once

#include "kernels/cuda/flash_head.cuh"

namespace halfstep::cuda {

template <typename Tiling>
struct ForwardTiles {
  Tiling::OwnTile query;
  Tiling::StreamedTile key[Tiling::kBuffers];
  Tiling::StreamedTile value[Tiling::kBuffers];
};

template <typename Tiling>
__device__ void Forward(const kernels::Attention& args) {
  using Place = Tiling::Place;
  const FlashHead<Tiling> head(args, Side::kQueries);
  if (head.first >= head.queries) return;
  auto& tiles = SharedTiles<ForwardTiles<Tiling>>();
  tiles.query.BeginCopy(head.OfQueries(args.query), head.first);
  const uint64_t dropout_keys[2] = {head.DropoutKeyOf(args.dropout, head.PositionOf(0)),
                                    head.DropoutKeyOf(args.dropout, head.PositionOf(1))};
  const float gain = args.dropout.gain();
  float maxima[2] = {-INFINITY, -INFINITY};
  float totals[2] = {};  // Of this lane's columns.
  typename Tiling::Sums sums;

  const auto begin_copy = [&](int first_key, int buffer) {
    tiles.key[buffer].BeginCopy(head.OfKeys(args.key), first_key);
    tiles.value[buffer].BeginCopy(head.OfKeys(args.value), first_key);
  };
  StreamTiles<Tiling>(0, head.VisibleKeys(args.causal), begin_copy, [&](int first_key, int buffer) {
    if (head.HidesFromWarp(args.causal, first_key)) return;
    auto scores = Pair(tiles.query, tiles.key[buffer]);
    head.ScaleAndMask(args, first_key, scores);
    float corrections[2] = {maxima[0], maxima[1]};
    scores.ForEach(
        [&](int half, int /*column*/, float score) { maxima[half] = fmaxf(maxima[half], score); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      maxima[half] = WarpReduce<4>(maxima[half], Larger{});
      corrections[half] = Exp2(corrections[half] - maxima[half]);
      totals[half] *= corrections[half];
    }
    sums.ForEach([&](int half, int /*column*/, float& sum) { sum *= corrections[half]; });
    scores.ForEach([&](int half, int /*column*/, float& score) {
      totals[half] += score = Exp2(score - maxima[half]);
    });
    if (args.dropout.active()) {
      scores.ForEach([&](int half, int column, float& weight) {
        weight *= DropoutFactor(args.dropout, gain, dropout_keys[half], first_key + column);
      });
    }
    AddWeighted(sums, scores, tiles.value[buffer], Place::FirstColumn(), args.value.dtype);
  });

  float inverses[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = WarpReduce<4>(totals[half], Plus{});
    inverses[half] = 1 / total;
    if (Place::LeadsRow() && head.PositionOf(half) < head.queries)
      head.LogSumExp(args, head.PositionOf(half)) = maxima[half] / kLog2E + logf(total);
  }
  sums.ForEach([&](int half, int /*column*/, float& sum) { sum *= inverses[half]; });
  const kernels::TensorMonitor none;
  Meter unread(none);
  tiles.query.Write(sums, head.OfQueries(args.out), head.first, unread);
}

}  // namespace halfstep::cuda
