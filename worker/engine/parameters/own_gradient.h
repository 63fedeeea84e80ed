#pragma once

#include <vector>

#include "worker/engine/parameters/parameter_store.h"

namespace halfstep {

// Measures a rank's own gradient piece by piece, just before each piece joins the sum over the
// ranks. Another worker that is given the same samples must come to the same figure.
class OwnGradient {
 public:
  // `store` must outlive this. It allocates, so check the device's status.
  OwnGradient(Device& device, const ParameterStore& store);

  // Starts an attempt, whose gradient times `scale` is unscaled. The first float of `total`, a row
  // of two zeros, gets the sum of squares; with no `total` nothing is measured. A drill's
  // `error_factor` multiplies the gradient.
  void Begin(const Tensor& total, double scale, double error_factor);
  // Takes the finished elements `range` of the store's gradient, which end where a parameter does.
  // Pieces come in order, and the last adds them all to the total.
  void Take(Range range);

 private:
  Device& device_;
  const ParameterStore& store_;
  std::vector<kernels::Chunk> chunks_;  // Of the whole stage, whatever the shard.
  Array table_;
  Array rows_;
  Tensor total_;
  float scale_ = 1;
  float error_factor_ = 1;
};

}  // namespace halfstep
