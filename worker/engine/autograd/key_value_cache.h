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
  // `offsets` divide the first step's rows into sequences. Each layer gets room for `max_rows`
  // rows.
  KeyValueCache(Device& device, std::vector<int32_t> offsets, int64_t max_rows)
      : device_(device), offsets_(std::move(offsets)), max_rows_(max_rows) {}

  // Returns true until the first call of Advance.
  bool is_first_step() const { return old_rows_ == 0; }
  // Begins a later step, in which sequence i continues what was sequence parents[i].
  void Advance(std::span<const int32_t> parents);

  // Stores the keys and values of causal self-`attention`. After the first step, also points
  // `attention` at all the keys and values so far.
  void Extend(kernels::Attention& attention);
  // Calls `compute` in the first step, and returns the same result in later ones. Use it for
  // constants such as the keys of an encoder's output.
  Variable Once(absl::FunctionRef<Variable()> compute);

 private:
  Device& device_;
  std::vector<int32_t> offsets_;
  const int64_t max_rows_;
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
