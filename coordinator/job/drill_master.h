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
  // Takes the drills that stage an outage out of `task`. Returns
  // the members of `ranks` that are to be lost. Each such drill fires once, though it cuts its
  // attempt short.
  std::vector<Member> StageOutages(std::span<const Member> ranks, worker::v1::TrainTask& task);
  // Whether a drill has made this worker seem frozen, so that what it sends is to be ignored.
  bool IsFrozen(WorkerId worker) const { return frozen_.contains(worker); }
  // Whether a drill has made this worker's gradient wrong in the attempt that was last assigned.
  bool HasMiscalculated(WorkerId worker) const { return miscalculating_.contains(worker); }

 private:
  // By their first attempt, their fault and their first rank.
  std::map<std::tuple<int64_t, std::string, int>, std::pair<WorkerId, v1::Drill>> lasting_;
  std::set<WorkerId> miscalculating_;
  std::set<std::tuple<int64_t, std::string, int>> fired_outages_;
  std::set<WorkerId> frozen_;
};

}  // namespace halfstep::coordinator
