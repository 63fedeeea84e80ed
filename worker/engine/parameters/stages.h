// How a model is cut into pipeline stages, and the order in which each works. Both are pure.
#pragma once

#include <vector>

#include "worker/engine/nn/model.h"

namespace halfstep {

// Cuts the segments of `model` into `stages` non-empty runs, minimising the work of the busiest.
StatusOr<std::vector<Range>> CutStages(const Model& model, int stages);

// One entry in a stage's schedule.
struct Move {
  enum class Kind : uint8_t {
    kForward,
    kBackward,
    kExchangeWithPrevious,  // Sends the stage before a gradient, and receives an input.
    kExchangeWithNext,      // Sends the stage after an output, and receives a gradient.
  };
  static constexpr int64_t kNone = -1;

  Kind kind = Kind::kForward;
  // The micro-batch that the stage computes or sends.
  int64_t own = kNone;
  // The micro-batch that the stage receives.
  int64_t received = kNone;
};

// Returns the moves of `stage` under the one-forward-one-backward (1F1B) schedule of Narayanan et
// al., 2021, which has at most `stages - stage` micro-batches in flight. An exchange may wait for
// the neighbour's, so sends and receives that cross are one move.
std::vector<Move> Schedule(int stages, int stage, int64_t micro_batches, bool training);

}  // namespace halfstep
