#pragma once

#include <map>
#include <set>
#include <span>
#include <tuple>

#include "coordinator/job/membership.h"

namespace halfstep::coordinator {

// Owns which workers the drills have gone to, since some stay with a worker as its rank changes.
// It is not stored, so a drill ends with the coordinator or the worker's stream.
class DrillMaster {
 public:
  // Gives `task`, which has the drills of its attempt, those that fire in it. The `ranks` are its
  // workers. A passing fault of one worker does not come again in a repeat of the attempt.
  void Assign(std::span<const Member> ranks, bool is_repeat, worker::v1::TrainTask& task);
  // Whether a drill has made this worker's gradient wrong in the attempt that was last assigned.
  bool HasMiscalculated(WorkerId worker) const { return miscalculating_.contains(worker); }

 private:
  // By their first attempt, their fault and their first rank.
  std::map<std::tuple<int64_t, std::string, int>, std::pair<WorkerId, v1::Drill>> lasting_;
  std::set<WorkerId> miscalculating_;
};

}  // namespace halfstep::coordinator
