#pragma once

#include <string>

#include "common/spec/parallel_rank.h"
#include "coordinator/effects.h"
#include "coordinator/job/weight_version.h"

namespace halfstep::coordinator {

// A worker that a job has.
struct Member {
  WorkerId id = 0;
  std::string name;
  std::string node;
  WeightVersion weights;   // The weights that its replica has.
  WeightVersion gradient;  // The attempt whose gradient it came back with, undecided.
  bool leaving = false;    // It is to go, at the first barrier at which that loses nothing.
  ParallelRank parallel;   // The place in which it got its replica.
  std::string engine;      // As in the Worker message.
  std::string build;       // Equal for workers whose devices and software round alike.

  // Whether its replica has the job's `current` weights.
  bool Has(const WeightVersion& current) const {
    return current != WeightVersion() && weights == current;
  }
};

}  // namespace halfstep::coordinator
