// How attention kernels find their work. Blocks are numbered by sequence, then head, then tile, so
// that those which read the same keys run close together.
#pragma once

#include "kernels/cuda/meter.cuh"

namespace halfstep::cuda {

struct AttentionGradients {
  kernels::AttentionBackward args;
  // By query and head: the mean of the weights' gradients under the probabilities. The kernel for
  // the queries writes it, and the one for the keys reads it.
  float* expected;
};

// Whose rows a kernel's blocks divide. A block of keys serves all the query heads of its group.
enum class Side : uint8_t { kQueries, kKeys };

constexpr const kernels::Sequences& SequencesOf(const kernels::Attention& args, Side side) {
  return side == Side::kKeys ? args.key_sequences : args.query_sequences;
}

inline unsigned BlocksFor(const kernels::Attention& args, Side side, int64_t tile_rows) {
  const kernels::Sequences& sequences = SequencesOf(args, side);
  const int64_t heads = args.heads / (side == Side::kKeys ? args.group_size() : 1);
  return static_cast<unsigned>(sequences.count() * heads * CeilDiv(sequences.longest, tile_rows));
}

// As Attention::group_size, without a 64-bit division.
__device__ inline int GroupSize(const kernels::Attention& args) {
  return static_cast<int>(static_cast<unsigned>(args.query.columns) /
                          static_cast<unsigned>(args.key.columns));
}

// One head of one sequence, and the first position of this block's tile in it.
struct Head {
  __device__ Head(const kernels::Attention& args, Side side, int tile_rows, bool last_first) {
    const kernels::Sequences& tiled = SequencesOf(args, side);
    const unsigned tiles = (static_cast<unsigned>(tiled.longest) + tile_rows - 1) / tile_rows;
    const unsigned tile = blockIdx.x % tiles;
    const auto group = static_cast<unsigned>(GroupSize(args));
    const unsigned task = blockIdx.x / tiles * (side == Side::kKeys ? group : 1);
    const unsigned sequence = task / static_cast<unsigned>(args.heads);
    index = static_cast<int>(task % static_cast<unsigned>(args.heads));
    key_index = static_cast<int>(static_cast<unsigned>(index) / group);
    size = static_cast<int>(static_cast<unsigned>(args.query.columns) /
                            static_cast<unsigned>(args.heads));
    first = static_cast<int>(last_first ? tiles - 1 - tile : tile) * tile_rows;
    const int32_t* query_offsets = As<int32_t>(args.query_sequences.offsets.data) + sequence;
    const int32_t* key_offsets = As<int32_t>(args.key_sequences.offsets.data) + sequence;
    query_row = query_offsets[0];
    queries = query_offsets[1] - query_row;
    key_row = key_offsets[0];
    keys = key_offsets[1] - key_row;
  }

  __device__ float& LogSumExp(const kernels::Attention& args, int query) const {
    return As<float>(args.log_sum_exp.data)[(query_row + query) * args.log_sum_exp.stride + index];
  }
  __device__ float& Expected(const AttentionGradients& gradients, int query) const {
    return gradients.expected[(query_row + query) * gradients.args.forward.heads + index];
  }

  int index;  // Of the query head. A block of keys starts with the first of its group.
  int key_index;
  int size;  // In columns.
  int first;
  int query_row;
  int queries;
  int key_row;
  int keys;
};

}  // namespace halfstep::cuda
