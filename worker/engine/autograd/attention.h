// Attention as a differentiable operation, however a model lays its heads out.
#pragma once

#include "worker/engine/autograd/key_value_cache.h"
#include "worker/engine/autograd/tape.h"

namespace halfstep::ops {

// Where the queries, the keys or the values are: head h starts at column first + h * stride. The
// three are in one variable, which they fill, or else each fills its own.
struct Heads {
  Variable variable;
  int64_t count = 1;  // Keys and values may have fewer heads than the queries, which share them.
  int64_t first = 0;
  int64_t stride = 0;  // 0 if they lie side by side.
};

struct AttentionOptions {
  kernels::Sequences query_sequences;
  kernels::Sequences key_sequences;
  int64_t head_size = 1;
  float scale = 1;
  bool causal = false;
  kernels::Dropout dropout;
  // Optional: they turn the queries and the keys, as in kernels::Rotary.
  Array angles;
  Tensor positions;
  KeyValueCache* cache = nullptr;  // In generation: adds the keys and values of the earlier steps.
};

Variable Attend(Tape& tape, std::string_view name, const Heads& query, const Heads& key,
                const Heads& value, const AttentionOptions& options);

}  // namespace halfstep::ops
