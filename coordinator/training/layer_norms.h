#pragma once

#include <map>
#include <string>

#include "coordinator/training/evidence.h"

namespace halfstep::coordinator {

// Remembers each layer's gradient norm at a recent calm step, to say where a spike was. No verdict
// depends on it, so it is not stored.
class LayerNorms {
 public:
  // Whether the attempt at `step` should report its parameters' norms for Remember.
  static bool IsDue(int64_t step) { return step % 16 == 1; }
  // Takes the reports on a calm attempt. Those without the norms are ignored.
  void Remember(Reports reports);
  // Adds to `spike` the layers that jumped, and the samples of the ranks with the largest
  // gradients.
  void Describe(Reports reports, v1::SpikeEvent& spike) const;

 private:
  std::map<std::string, double> squares_;
};

}  // namespace halfstep::coordinator
