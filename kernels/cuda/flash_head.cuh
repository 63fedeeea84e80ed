// What the passes of flash attention share: a head's place, its mask, and its softmax.
#pragma once

#include <numbers>

#include "kernels/cuda/flash_tiling.cuh"
#include "kernels/cuda/heads.cuh"

namespace halfstep::cuda {

// Scores are kept in powers of two, which is what the hardware's exponential takes.
inline constexpr float kLog2E = std::numbers::log2e_v<float>;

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

template <typename Tiling>
struct FlashHead : Head {
  using Place = Tiling::Place;

  // Under a causal mask the last queries and the first keys have the most to do, so they start
  // first.
  __device__ FlashHead(const kernels::Attention& args, Side side)
      : Head(args, side, Tiling::kOwnRows, side == Side::kQueries) {}

  __device__ Strip OfQueries(const Tensor& tensor) const {
    return Of(tensor, query_row, queries, index);
  }
  __device__ Strip OfKeys(const Tensor& tensor) const {
    return Of(tensor, key_row, keys, key_index);
  }

  // Positions in the sequence: of the warp's first row, and of one of this lane's two rows.
  __device__ int WarpPosition() const { return first + Place::FirstRow(); }
  __device__ int PositionOf(int half) const { return first + Place::RowOf(half); }

  // How many keys the block's queries see.
  __device__ int VisibleKeys(bool causal) const {
    return causal ? min(keys, first + Tiling::kOwnRows) : keys;
  }
  // Whether the mask hides all the keys from `first_key` on from the warp's queries.
  __device__ bool HidesFromWarp(bool causal, int first_key) const {
    return Tiling::kStreamedRows < Tiling::kOwnRows && causal &&
           first_key >= WarpPosition() + kWarpRows;
  }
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
      if (first_key + column >= (args.causal ? min(keys, PositionOf(half) + 1) : keys))
        score = -INFINITY;
    });
  }

 private:
  __device__ Strip Of(const Tensor& tensor, int first_row, int rows, int head) const {
    Strip strip{tensor.data, Tiling::TypeOf(tensor), rows, size, tensor.stride};
    strip.data = strip.At(first_row, head * size);
    return strip;
  }
};

}  // namespace halfstep::cuda
