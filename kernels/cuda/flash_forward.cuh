// Flash attention's forward pass, for one block of queries.
#pragma once

#include "kernels/cuda/flash_head.cuh"

namespace halfstep::cuda {

template <DType kType, int kSize>
struct ForwardTiles {
  Tile<kType, kBlockRows, kSize> query;
  Tile<kType, kBlockRows, kSize> key[2];
  Tile<kType, kBlockRows, kSize> value[2];
};

#if HS_HAS_FLASH

template <DType kType, int kSize>
__device__ void Forward(const kernels::Attention& args) {
  // Under a causal mask the last tiles have the most to do, so they start first.
  const FlashHead<kSize> head(args, args.query_sequences, kBlockRows, true);
  if (head.first >= head.queries) return;
  auto& tiles = SharedTiles<ForwardTiles<kType, kSize>>();
  tiles.query.BeginCopy(head.OfQueries(args.query), head.first);
  const uint64_t dropout_keys[2] = {head.DropoutKeyOf(args.dropout, head.QueryOf(0)),
                                    head.DropoutKeyOf(args.dropout, head.QueryOf(1))};
  const float gain = args.dropout.gain();
  float maxima[2] = {-INFINITY, -INFINITY};
  float totals[2] = {};  // Of this lane's columns.
  Fragment<kSize> sums;

  const auto begin_copy = [&](int first_key, int buffer) {
    tiles.key[buffer].BeginCopy(head.OfKeys(args.key), first_key);
    tiles.value[buffer].BeginCopy(head.OfKeys(args.value), first_key);
  };
  StreamTiles<kBlockRows>(
      0, head.VisibleKeys(args.causal), begin_copy, [&](int first_key, int buffer) {
        Fragment<kBlockRows> scores = Pair(tiles.query, tiles.key[buffer]);
        head.ScaleAndMask(args, first_key, scores);
        float corrections[2] = {maxima[0], maxima[1]};
        scores.ForEach([&](int half, int /*column*/, float score) {
          maxima[half] = fmaxf(maxima[half], score);
        });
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
        AddWeighted(sums, scores, tiles.value[buffer]);
      });

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    totals[half] = WarpReduce<4>(totals[half], Plus{});
    if (threadIdx.x % 4 == 0 && head.QueryOf(half) < head.queries) {
      head.LogSumExp(args, head.QueryOf(half)) = maxima[half] / kLog2E + logf(totals[half]);
    }
  }
  tiles.query.Write(sums, {1 / totals[0], 1 / totals[1]}, head.OfQueries(args.out), head.first);
}

#endif

}  // namespace halfstep::cuda
