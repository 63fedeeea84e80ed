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

inline unsigned BlocksFor(const kernels::Attention& args, const kernels::Sequences& sequences,
                          int64_t tile_rows) {
  return static_cast<unsigned>(sequences.count() * args.heads *
                               CeilDiv(sequences.longest, tile_rows));
}

// One head of one sequence, and the first position of this block's tile in it.
struct Head {
  __device__ Head(const kernels::Attention& args, const kernels::Sequences& tiled, int tile_rows,
                  bool last_first) {
    const unsigned tiles = (static_cast<unsigned>(tiled.longest) + tile_rows - 1) / tile_rows;
    const unsigned tile = blockIdx.x % tiles;
    const unsigned task = blockIdx.x / tiles;
    const unsigned sequence = task / static_cast<unsigned>(args.heads);
    index = static_cast<int>(task % static_cast<unsigned>(args.heads));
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

  int index;
  int size;  // In columns.
  int first;
  int query_row;
  int queries;
  int key_row;
  int keys;
};

}  // namespace halfstep::cuda
