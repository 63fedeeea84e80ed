// Attention on tensor cores, for 16-bit types and heads of 32, 64 or 128.
//
// A block keeps 64 rows of one side in shared memory, and streams the other side past them through
// two buffers: one is being copied while the other is multiplied. The backward pass is two kernels,
// one for the queries and one for the keys and values. That computes the scores twice, but needs no
// atomics, so the bits repeat.

#include <numbers>

#include "kernels/cuda/heads.cuh"
#include "kernels/cuda/tensor_cores.cuh"

namespace halfstep::cuda {
namespace {

// In the backward pass the widest head streams fewer rows, to fit in registers and in sm_86's 99
// KB.
constexpr int StreamedRows(int head_size) { return head_size == 128 ? 32 : 64; }

template <DType kType, int kSize>
struct ForwardTiles {
  Tile<kType, kBlockRows, kSize> query;
  Tile<kType, kBlockRows, kSize> key[2];
  Tile<kType, kBlockRows, kSize> value[2];
};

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

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800

// Scores are kept in powers of two, which is what the hardware's exponential takes.
constexpr float kLog2E = std::numbers::log2e_v<float>;

template <typename Tiles>
__device__ Tiles& SharedTiles() {
  extern __shared__ uint4 shared_memory[];
  return *reinterpret_cast<Tiles*>(shared_memory);
}

__device__ float Exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

template <int kSize>
struct FlashHead : Head {
  using Head::Head;

  __device__ Strip OfQueries(const Tensor& tensor) const {
    return {tensor, query_row, queries, index * kSize};
  }
  __device__ Strip OfKeys(const Tensor& tensor) const {
    return {tensor, key_row, keys, index * kSize};
  }
  __device__ int VisibleKeys(bool causal) const {
    return causal ? min(keys, first + kBlockRows) : keys;
  }
  // The query of one of this lane's two rows.
  __device__ int QueryOf(int half) const { return first + Fragment<kSize>::RowOf(half); }
  __device__ uint64_t DropoutKeyOf(const kernels::Dropout& dropout, int query) const {
    return query < queries ? DropoutKey(dropout, query_row + query, index) : 0;
  }

  // Scales the scores of this block's queries and the keys from `first_key` on, and masks them.
  template <int kKeys>
  __device__ void ScaleAndMask(const kernels::Attention& args, int first_key,
                               Fragment<kKeys>& scores) const {
    const float scale = args.scale * kLog2E;
    scores.ForEach([&](int /*half*/, int /*column*/, float& score) { score *= scale; });
    if (first_key + kKeys <= (args.causal ? min(keys, first + 1) : keys)) return;
    scores.ForEach([&](int half, int column, float& score) {
      if (first_key + column >= (args.causal ? min(keys, QueryOf(half) + 1) : keys))
        score = -INFINITY;
    });
  }
};

// Calls body(first row, buffer) for each tile of `rows`, while begin_copy(first row, buffer)
// fetches the next.
template <int kRows, typename BeginCopy, typename Body>
__device__ void StreamTiles(int begin, int end, BeginCopy begin_copy, Body body) {
  begin_copy(begin, 0);
  CommitCopies();
  AwaitCopies();
#pragma unroll 1
  for (int first = begin, buffer = 0; first < end; first += kRows, buffer ^= 1) {
    if (first + kRows < end) begin_copy(first + kRows, buffer ^ 1);
    CommitCopies();
    body(first, buffer);
    AwaitCopies();
  }
}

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
          slope = Exp2(score - log_sum_exp[half]) * (slope - expected[half]);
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
          score = Exp2(score * scale - tiles.log_sum_exp[buffer][column]);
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

#define HS_FROM_SM_80(...) __VA_ARGS__
#else
#define HS_FROM_SM_80(...) __trap()
#endif

template <DType kType, int kSize>
__global__ void __launch_bounds__(kTileThreads)
    FlashForward(const __grid_constant__ kernels::Attention args) {
  HS_FROM_SM_80(Forward<kType, kSize>(args));
}

// Left to itself, ptxas spills a register of the smallest to fit one more block.
template <DType kType, int kSize>
__global__ void __launch_bounds__(kTileThreads, kSize == 32 ? 4 : 1)
    FlashQueryGradient(const __grid_constant__ AttentionGradients gradients) {
  HS_FROM_SM_80(QueryGradient<kType, kSize>(gradients));
}

template <DType kType, int kSize>
__global__ void __launch_bounds__(kTileThreads)
    FlashKeyGradients(const __grid_constant__ AttentionGradients gradients) {
  HS_FROM_SM_80(KeyGradients<kType, kSize>(gradients));
}

struct Variant {
  DType dtype;
  int head_size;
  void (*forward)(kernels::Attention);
  void (*query_gradient)(AttentionGradients);
  void (*key_gradients)(AttentionGradients);
  size_t forward_bytes;
  size_t backward_bytes;
};

template <DType kType, int kSize>
constexpr Variant VariantOf() {
  return {kType,
          kSize,
          &FlashForward<kType, kSize>,
          &FlashQueryGradient<kType, kSize>,
          &FlashKeyGradients<kType, kSize>,
          sizeof(ForwardTiles<kType, kSize>),
          sizeof(BackwardTiles<kType, kSize>)};
}

const Variant* FindVariant(const kernels::Attention& args, std::initializer_list<Tensor> tensors,
                           const Stream& stream) {
  static const Variant kVariants[] = {
      VariantOf<DType::kF16, 32>(),  VariantOf<DType::kF16, 64>(),  VariantOf<DType::kF16, 128>(),
      VariantOf<DType::kBF16, 32>(), VariantOf<DType::kBF16, 64>(), VariantOf<DType::kBF16, 128>()};
  for (const Tensor& tensor : tensors) {
    if (reinterpret_cast<uintptr_t>(tensor.data) % 16 != 0 || tensor.stride % kPack != 0)
      return nullptr;
  }
  for (const Variant& variant : kVariants) {
    if (stream.capability() >= 80 && variant.dtype == args.query.dtype &&
        variant.head_size == args.head_size())
      return &variant;
  }
  return nullptr;
}

}  // namespace

bool RunFlash(const kernels::Attention& args, Stream& stream) {
  const Variant* variant = FindVariant(args, {args.query, args.key, args.value, args.out}, stream);
  if (variant == nullptr) return false;
  stream.Launch(
      variant->forward,
      {BlocksFor(args, args.query_sequences, kBlockRows), kTileThreads, variant->forward_bytes},
      args);
  return true;
}

bool RunFlash(const kernels::AttentionBackward& args, float* expected, Stream& stream) {
  const kernels::Attention& forward = args.forward;
  const Variant* variant =
      FindVariant(forward,
                  {forward.query, forward.key, forward.value, args.out_gradient,
                   args.query_gradient, args.key_gradient, args.value_gradient},
                  stream);
  if (variant == nullptr) return false;
  const AttentionGradients gradients{args, expected};
  stream.Launch(variant->query_gradient,
                {BlocksFor(forward, forward.query_sequences, kBlockRows), kTileThreads,
                 variant->backward_bytes},
                gradients);
  stream.Launch(variant->key_gradients,
                {BlocksFor(forward, forward.key_sequences, kBlockRows), kTileThreads,
                 variant->backward_bytes},
                gradients);
  return true;
}

}  // namespace halfstep::cuda
