// How a model is cut into pipeline stages, and the order in which each works. Both are pure.
#pragma once

#include <vector>

#include "worker/engine/nn/model.h"

namespace halfstep {

// Runs of segments, such that the most work in any one is least. None is empty.
StatusOr<std::vector<Range>> CutStages(const Model& model, int stages);

// One thing that a stage does. Numbers are of micro-batches.
struct Move {
  enum class Kind : uint8_t {
    kForward,
    kBackward,
    kWithEarlier,  // Sends the stage before a gradient, and receives an input.
    kWithLater,    // Sends the stage after an output, and receives a gradient.
  };
  static constexpr int64_t kNone = -1;

  Kind kind = Kind::kForward;
  int64_t own = kNone;  // That it computes or sends.
  int64_t received = kNone;
};

// One forward, one backward (Narayanan et al., 2021): a stage has at most `stages - stage`
// micro-batches between the two. An exchange may wait for the neighbour's, so sends and receives
// that cross are one move.
std::vector<Move> Schedule(int stages, int stage, int64_t micro_batches, bool training);

}  // namespace halfstep
