#pragma once

#include <bitset>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "coordinator/job/membership.h"
#include "coordinator/training/evidence.h"

namespace halfstep::coordinator {

// Owns how fast each of a job's workers is, and which are stragglers. A worker is compared only
// with the peers of its stage in the same attempt, so a slowdown that all share is nobody's. It is
// not stored: after a restart a straggler is found again.
class PaceMonitor {
 public:
  // What one attempt shows.
  struct Reading {
    double lag_seconds = 0;  // By which the slowest rank's own work outlasted the median's.
    int slowest_rank = 0;
    std::vector<v1::StragglerEvent>
        changes;  // Without their step. Each is "reported" or "recovered".
  };

  // Takes an applied attempt of `ranks`, which took `seconds`.
  Reading Observe(std::span<const Member> ranks, Reports reports, double seconds);
  // Forgets a worker that has left the job, but for its being slow.
  void Forget(WorkerId worker) { paces_.erase(worker); }

  // The workers that have been named, also those that have left since.
  const std::set<WorkerId>& stragglers() const { return stragglers_; }
  // A member's recent time over its peers', for the same work.
  double SlowdownOf(WorkerId worker) const;
  // Deals `slices` micro-batches so that the `ranks` finish together, as TrainTask.share_ends.
  // Empty if none is a straggler, or there are too few to share out.
  std::vector<int32_t> Balance(std::span<const Member> ranks, int64_t slices) const;

 private:
  static constexpr size_t kWindow = 60;

  struct Pace {
    std::bitset<kWindow> slow;  // In each of its last attempts.
    double slowdown = 1;
    double cost = 0;
  };

  // Notes one attempt of `member`, and adds to `reading` if that changes what it is taken for.
  void Note(const Member& member, double slowdown, double cost, bool holds_up, Reading& reading);

  std::map<WorkerId, Pace> paces_;
  std::set<WorkerId> stragglers_;
};

}  // namespace halfstep::coordinator
