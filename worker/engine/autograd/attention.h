// Attention as a differentiable operation, however a model lays its heads out.
#pragma once

#include "worker/engine/autograd/key_value_cache.h"
#include "worker/engine/autograd/tape.h"

namespace halfstep::ops {

// Locates the queries, the keys or the values: head h starts at column first + h * stride. Either
// all three share one variable, which they fill, or each fills its own.
struct Heads {
  Variable variable;
  int64_t count = 1;  // Keys and values may have fewer heads than the queries, which share them.
  int64_t first = 0;
  int64_t stride = 0;  // 0 if the heads lie side by side.
};

// The settings of one call of Attend. kernels::Attention describes the shared fields.
struct AttentionOptions {
  kernels::Sequences query_sequences;
  kernels::Sequences key_sequences;
  int64_t head_size = 1;
  float scale = 1;
  bool causal = false;
  kernels::Dropout dropout;
  // The table for rotary position embedding of queries and keys, as in kernels::Rotary; optional.
  Array angles;
  // Each row's position, [1, rows] in I32. Needed only with `angles`.
  Tensor positions;
  KeyValueCache* cache = nullptr;  // In generation: adds the keys and values of the earlier steps.
};

// Returns softmax(scale q k^T) v as [query rows, query.count * head_size], and records its
// derivative on `tape`. Faults in the result are reported under `name`. With `options.angles`, the
// queries and keys may be rotated in place, so nothing else may use their variables.
Variable Attend(Tape& tape, std::string_view name, const Heads& query, const Heads& key,
                const Heads& value, const AttentionOptions& options);

}  // namespace halfstep::ops
