// Flash attention's backward pass. It is two kernels, one for the queries and one for the keys and
// values. That computes the scores twice, but needs no atomics, so the bits repeat.
#pragma once

#include "kernels/cuda/flash_head.cuh"

namespace halfstep::cuda {

// The widest head streams fewer rows, to fit in registers and in sm_86's 99 KB.
constexpr int StreamedRows(int head_size) { return head_size == 128 ? 32 : 64; }

// `own` and `streamed` are the queries or the keys. Each has a partner: the output's gradient for
// the queries, and the values for the keys.
template <DType kType, int kSize>
struct BackwardTiles {
  static constexpr int kStreamed = StreamedRows(kSize);

  Tile<kType, kBlockRows, kSize> own;
  Tile<kType, kBlockRows, kSize> own_partner;
  Tile<kType, kStreamed, kSize> streamed[2];
  Tile<kType, kStreamed, kSize> streamed_partner[2];
  // Of streamed queries.
  uint64_t dropout_key[2][kStreamed];
  float log_sum_exp[2][kStreamed];
  float expected[2][kStreamed];
};

#if HS_HAS_FLASH

// The dot product of a query's output and its gradient, shared among the four lanes that have it.
template <DType kType, int kSize>
__device__ float ExpectedOf(const Strip& out, const Strip& out_gradient, int query) {
  const auto row_of = [&](const Strip& strip) {
    return Row(Tensor::Dense(reinterpret_cast<std::byte*>(strip.data + query * strip.stride), kType,
                             1, query < strip.rows ? kSize : 0),
               0);
  };
  float sum = 0;
#pragma unroll 1
  for (int column = static_cast<int>(threadIdx.x % 4) * kPack; column < kSize;
       column += 4 * kPack) {
    const Floats a = row_of(out).Load(column);
    const Floats b = row_of(out_gradient).Load(column);
    HS_FOR_PACK (i) sum += a[i] * b[i];
  }
  return WarpReduce<4>(sum, Plus{});
}

// Writes factor * sums through a tile, as the rows of `strip` from `first` on.
template <DType kType, int kSize, typename Tile>
__device__ void WriteGradient(Tile& tile, Fragment<kSize>& sums, float factor, const Strip& strip,
                              int first, Meter& meter) {
  tile.Write(sums, {factor, factor}, strip, first);
  sums.ForEach([&](int half, int /*column*/, float sum) {
    meter.Note(kType, first + sums.RowOf(half) < strip.rows ? sum * factor : 0);
  });
}

template <DType kType, int kSize>
__device__ void QueryGradient(const AttentionGradients& gradients) {
  const kernels::AttentionBackward& args = gradients.args;
  const kernels::Attention& forward = args.forward;
  const FlashHead<kSize> head(forward, forward.query_sequences, kBlockRows, true);
  if (head.first >= head.queries) return;
  auto& tiles = SharedTiles<BackwardTiles<kType, kSize>>();
  tiles.own.BeginCopy(head.OfQueries(forward.query), head.first);
  tiles.own_partner.BeginCopy(head.OfQueries(args.out_gradient), head.first);
  const float gain = forward.dropout.gain();
  uint64_t dropout_keys[2];
  float log_sum_exp[2];
  float expected[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = head.QueryOf(half);
    dropout_keys[half] = head.DropoutKeyOf(forward.dropout, query);
    log_sum_exp[half] = query < head.queries ? head.LogSumExp(forward, query) * kLog2E : 0;
    expected[half] = ExpectedOf<kType, kSize>(head.OfQueries(forward.out),
                                              head.OfQueries(args.out_gradient), query);
    if (threadIdx.x % 4 == 0 && query < head.queries)
      head.Expected(gradients, query) = expected[half];
  }

  Fragment<kSize> sums;
  Meter meter(args.gauge);
  const auto begin_copy = [&](int first_key, int buffer) {
    tiles.streamed[buffer].BeginCopy(head.OfKeys(forward.key), first_key);
    tiles.streamed_partner[buffer].BeginCopy(head.OfKeys(forward.value), first_key);
  };
  StreamTiles<StreamedRows(kSize)>(
      0, head.VisibleKeys(forward.causal), begin_copy, [&](int first_key, int buffer) {
        auto scores = Pair(tiles.own, tiles.streamed[buffer]);
        auto slopes = Pair(tiles.own_partner, tiles.streamed_partner[buffer]);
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
        AddWeighted(sums, slopes, tiles.streamed[buffer]);
      });
  sums.ForEach([&](int half, int /*column*/, float& sum) {
    if (head.keys == 1 || (forward.causal && head.QueryOf(half) == 0)) sum = 0;
  });
  WriteGradient<kType>(tiles.own, sums, forward.scale, head.OfQueries(args.query_gradient),
                       head.first, meter);
  meter.Publish();
}

// Here tiles are transposed: a row is a key, and a column a query.
template <DType kType, int kSize>
__device__ void KeyGradients(const AttentionGradients& gradients) {
  constexpr int kStreamed = StreamedRows(kSize);
  const kernels::AttentionBackward& args = gradients.args;
  const kernels::Attention& forward = args.forward;
  const FlashHead<kSize> head(forward, forward.key_sequences, kBlockRows, false);
  if (head.first >= head.keys) return;
  auto& tiles = SharedTiles<BackwardTiles<kType, kSize>>();
  tiles.own.BeginCopy(head.OfKeys(forward.key), head.first);
  tiles.own_partner.BeginCopy(head.OfKeys(forward.value), head.first);
  const float gain = forward.dropout.gain();
  const float scale = forward.scale * kLog2E;
  const auto key_of = [&](int half) { return head.first + Fragment<kSize>::RowOf(half); };
  Fragment<kSize> key_sums;
  Fragment<kSize> value_sums;

  const auto begin_copy = [&](int first_query, int buffer) {
    tiles.streamed[buffer].BeginCopy(head.OfQueries(forward.query), first_query);
    tiles.streamed_partner[buffer].BeginCopy(head.OfQueries(args.out_gradient), first_query);
    if (threadIdx.x >= kStreamed) return;
    const int query = first_query + static_cast<int>(threadIdx.x);
    // Infinity gives a query that does not exist no weight.
    tiles.log_sum_exp[buffer][threadIdx.x] =
        query < head.queries ? head.LogSumExp(forward, query) * kLog2E : INFINITY;
    tiles.expected[buffer][threadIdx.x] =
        query < head.queries ? head.Expected(gradients, query) : 0;
    tiles.dropout_key[buffer][threadIdx.x] = head.DropoutKeyOf(forward.dropout, query);
  };
  StreamTiles<kStreamed>(
      forward.causal ? head.first : 0, head.queries, begin_copy, [&](int first_query, int buffer) {
        auto weights = Pair(tiles.own, tiles.streamed[buffer]);
        auto slopes = Pair(tiles.own_partner, tiles.streamed_partner[buffer]);
        weights.ForEach([&](int /*half*/, int column, float& score) {
          score = Probability(score * scale, tiles.log_sum_exp[buffer][column]);
        });
        if (forward.causal && first_query < head.first + kBlockRows) {
          weights.ForEach([&](int half, int column, float& weight) {
            if (key_of(half) > first_query + column) weight = 0;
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
                                 key_of(half));
          });
        } else {
          differentiate([](int /*half*/, int /*column*/) { return 1.0F; });
        }
        AddWeighted(value_sums, weights, tiles.streamed_partner[buffer]);
        AddWeighted(key_sums, slopes, tiles.streamed[buffer]);
      });
  Meter meter(args.gauge);
  WriteGradient<kType>(tiles.own, key_sums, forward.scale, head.OfKeys(args.key_gradient),
                       head.first, meter);
  WriteGradient<kType>(tiles.own_partner, value_sums, 1, head.OfKeys(args.value_gradient),
                       head.first, meter);
  meter.Publish();
}

#endif

}  // namespace halfstep::cuda
