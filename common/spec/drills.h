// The kinds of drill, and what those that scale something come to for one rank.
#pragma once

#include <string_view>

#include "halfstep/worker/v1/messages.pb.h"

namespace halfstep {

// Whether a drill's `fault` stays with its worker from its attempt on.
inline bool IsLasting(std::string_view fault) {
  return fault == "faulty_device" || fault == "slow_worker";
}
// Whether a drill's `fault` is the loss of a worker, which the coordinator stages by itself.
inline bool IsOutage(std::string_view fault) {
  return fault == "lost_worker" || fault == "frozen_worker";
}

// Whether a drill's `fault` takes a `factor`.
inline bool HasFactor(std::string_view fault) {
  return IsLasting(fault) || fault == "spike" || fault == "wrong_gradient";
}

// What the drills of an attempt multiply one rank's gradient and time by.
struct DrillFactors {
  double gradient = 1;
  double time = 1;

  static DrillFactors Of(const worker::v1::TrainTask& task, int rank) {
    DrillFactors factors;
    for (const v1::Drill& drill : task.drills()) {
      if (HasFactor(drill.fault()) && (drill.fault() == "spike" || drill.rank() == rank))
        (drill.fault() == "slow_worker" ? factors.time : factors.gradient) *= drill.factor();
    }
    return factors;
  }
};

}  // namespace halfstep
