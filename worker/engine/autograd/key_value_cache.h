#pragma once

#include <absl/functional/function_ref.h>

#include <span>
#include <vector>

#include "worker/engine/autograd/tape.h"

namespace halfstep {

// What attention keeps between the steps of generation. The first step takes whole prompts, and
// each later one a token for every sequence. Layers are told apart by the order in which they call.
class KeyValueCache {
 public:
  // `offsets` divide the first step's rows. No more than `most_rows` are ever kept.
  KeyValueCache(Device& device, std::vector<int32_t> offsets, int64_t most_rows)
      : device_(device), offsets_(std::move(offsets)), most_rows_(most_rows) {}

  bool is_first_step() const { return old_rows_ == 0; }
  // Before each later step: sequence i goes on from what sequence parents[i] was.
  void Advance(std::span<const int32_t> parents);

  // Keeps the keys and values of causal self-attention, and puts the earlier ones before them.
  void Extend(kernels::Attention& attention);
  // For what is the same at every step, such as the keys of an encoder's output.
  Variable Once(absl::FunctionRef<Variable()> compute);

 private:
  Device& device_;
  std::vector<int32_t> offsets_;
  const int64_t most_rows_;
  // A layer's rows hold keys, then values. They are packed as attention reads them, so each step
  // gathers them anew, from the old ones with the new behind them.
  std::vector<Array> layers_;
  std::vector<Variable> constants_;
  size_t next_layer_ = 0;
  size_t next_constant_ = 0;
  int64_t old_rows_ = 0;
  Array sources_;
  Array device_offsets_;
  int64_t longest_ = 0;
};

}  // namespace halfstep
