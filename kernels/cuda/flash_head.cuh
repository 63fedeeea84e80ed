// What the passes of flash attention share: a head's place, its mask, and the stream of tiles.
#pragma once

#include <numbers>

#include "kernels/cuda/heads.cuh"
#include "kernels/cuda/tensor_cores.cuh"

// The host's pass sees the code too, and a card before sm_80 does not.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define HS_HAS_FLASH 1
#else
#define HS_HAS_FLASH 0
#endif

namespace halfstep::cuda {

#if HS_HAS_FLASH

// Scores are kept in powers of two, which is what the hardware's exponential takes.
inline constexpr float kLog2E = std::numbers::log2e_v<float>;

template <typename Tiles>
__device__ Tiles& SharedTiles() {
  extern __shared__ uint4 shared_memory[];
  return *reinterpret_cast<Tiles*>(shared_memory);
}

__device__ inline float Exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Rounding can leave a huge score far above its own log-sum-exp. A NaN passes.
__device__ inline float Probability(float score, float log_sum_exp) {
  const float exponent = score - log_sum_exp;
  return Exp2(exponent > 0 ? 0 : exponent);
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
    // Always rounded: fused with a subtraction, a score could exceed its own maximum.
    scores.ForEach(
        [&](int /*half*/, int /*column*/, float& score) { score = __fmul_rn(score, scale); });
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

#endif

}  // namespace halfstep::cuda
