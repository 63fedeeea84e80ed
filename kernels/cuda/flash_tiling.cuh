// The sizes of flash attention's tiles, and the loop that streams them.
//
// A block keeps some rows of one side, queries or keys, in shared memory: its own rows. It streams
// all the rows of the other side past them, a tile at a time.
#pragma once

#include <type_traits>

#include "kernels/cuda/float_tile.cuh"
#include "kernels/cuda/tensor_cores.cuh"

namespace halfstep::cuda {

enum class Pass : uint8_t { kForward, kQueryGradient, kKeyGradients };

// The most shared memory that a block can have on sm_75, and on every later card.
inline constexpr int kMaxTuringSharedBytes = 64 << 10;
inline constexpr int kMaxSharedBytes = 99 << 10;

struct TileSizes {
  int own_rows;
  int streamed_rows;
  int buffers;  // With two, the next streamed tile is copied while this one is multiplied.
};

// The largest tiles that fit in registers and in shared memory.
constexpr TileSizes ChooseTileSizes(Pass pass, DType type, int width, bool turing) {
  const bool floats = type == DType::kF32;
  // A lane has registers for 128 sums, and for the scores of 64 streamed rows only if it has few.
  const bool few_sums = width <= (pass == Pass::kForward ? 128 : 64);
  TileSizes sizes{.own_rows = pass == Pass::kKeyGradients && width > 128 ? 32 : 64,
                  .streamed_rows = few_sums && !floats ? 64 : 32,
                  .buffers = floats || turing ? 1 : 2};
  // On Turing a copy passes through registers, of which 128 sums leave too few for more rows.
  if (turing && !floats && pass == Pass::kKeyGradients && width >= 128) sizes.streamed_rows = 16;
  const auto bytes = [&] {
    const int streamed = sizes.buffers * sizes.streamed_rows;
    const int rows = (pass == Pass::kForward ? 1 : 2) * sizes.own_rows + 2 * streamed;
    return rows * ((floats ? 4 : 2) * width + 16) +
           (pass == Pass::kKeyGradients ? 16 * streamed : 0);
  };
  // Own rows shrink late, since warps that share their rows all compute the same scores.
  while (bytes() > (turing ? kMaxTuringSharedBytes : kMaxSharedBytes)) {
    const bool shrinks_own = sizes.streamed_rows == kWarpRows && sizes.own_rows > kWarpRows;
    (shrinks_own ? sizes.own_rows : sizes.streamed_rows) /= 2;
  }
  return sizes;
}

// One pass's tiles for heads of up to kWidth. With kType FP32 they take tensors of any type.
template <Pass kPass, DType kType, int kWidth, bool kTuring>
struct Tiling {
  static constexpr TileSizes kSizes = ChooseTileSizes(kPass, kType, kWidth, kTuring);
  static constexpr int kOwnRows = kSizes.own_rows;
  static constexpr int kStreamedRows = kSizes.streamed_rows;
  static constexpr int kBuffers = kSizes.buffers;

  template <int kRows>
  using Tile = std::conditional_t<kType == DType::kF32, FloatTile<kRows, kWidth>,
                                  HalfTile<kType, kRows, kWidth>>;
  using OwnTile = Tile<kOwnRows>;
  using StreamedTile = Tile<kStreamedRows>;
  using Place = WarpPlace<kOwnRows, kWidth>;
  using Sums = Fragment<Place::kColumns>;

  // A tensor's type, as a constant where the tiles allow only one.
  static __device__ DType TypeOf(const Tensor& tensor) {
    return kType == DType::kF32 ? tensor.dtype : kType;
  }
};

template <typename Tiles>
__device__ Tiles& SharedTiles() {
  extern __shared__ uint4 shared_memory[];
  return *reinterpret_cast<Tiles*>(shared_memory);
}

// For each tile of the rows from `begin` to `end`, calls begin_copy(first row, buffer) and, once
// that copy and all earlier ones have landed, body(first row, buffer). It ends with a barrier.
template <typename Tiling, typename BeginCopy, typename Body>
__device__ void StreamTiles(int begin, int end, BeginCopy begin_copy, Body body) {
  constexpr int kRows = Tiling::kStreamedRows;
  if constexpr (Tiling::kBuffers == 1) {
#pragma unroll 1
    for (int first = begin;; first += kRows) {
      __syncthreads();
      if (first >= end) break;
      begin_copy(first, 0);
      __syncthreads();
      body(first, 0);
    }
  } else {
    const auto commit = [] { asm volatile("cp.async.commit_group;" ::: "memory"); };
    // The barrier also waits for all warps to be done with what the next copy will overwrite.
    const auto await = [] {
      asm volatile("cp.async.wait_group 0;" ::: "memory");
      __syncthreads();
    };
    begin_copy(begin, 0);
    commit();
    await();
#pragma unroll 1
    for (int first = begin, buffer = 0; first < end; first += kRows, buffer ^= 1) {
      if (first + kRows < end) begin_copy(first + kRows, buffer ^ 1);
      commit();
      body(first, buffer);
      await();
    }
  }
}

}  // namespace halfstep::cuda
