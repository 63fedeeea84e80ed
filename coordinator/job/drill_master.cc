#include "coordinator/job/drill_master.h"

#include <algorithm>

#include "common/spec/drills.h"

namespace halfstep::coordinator {

std::vector<Member> DrillMaster::StageOutages(std::span<const Member> ranks,
                                              worker::v1::TrainTask& task) {
  std::vector<Member> lost;
  for (const v1::Drill& drill : std::exchange(*task.mutable_drills(), {})) {
    const bool is_outage = IsOutage(drill.fault());
    const std::tuple key(task.attempt(), drill.fault(), drill.rank());
    if (fired_outages_.contains(key)) continue;
    if (!is_outage || drill.rank() >= std::ssize(ranks)) {
      *task.add_drills() = drill;
      continue;
    }
    fired_outages_.insert(key);
    if (drill.fault() == "frozen_worker") frozen_.insert(ranks[drill.rank()].id);
    if (drill.fault() == "lost_worker") lost.push_back(ranks[drill.rank()]);
  }
  return lost;
}

void DrillMaster::Assign(std::span<const Member> ranks, bool is_repeat,
                         worker::v1::TrainTask& task) {
  if (!is_repeat) miscalculating_.clear();
  for (const v1::Drill& drill : std::exchange(*task.mutable_drills(), {})) {
    if (IsLasting(drill.fault()) && drill.rank() < std::ssize(ranks)) {
      lasting_.try_emplace({task.attempt(), drill.fault(), drill.rank()}, ranks[drill.rank()].id,
                           drill);
    } else if (!is_repeat || drill.fault() == "spike") {
      *task.add_drills() = drill;
    }
  }
  for (const auto& [key, given] : lasting_) {
    const auto member = std::ranges::find(ranks, given.first, &Member::id);
    if (member != ranks.end())
      (*task.add_drills() = given.second).set_rank(member->parallel.rank());
  }
  for (const v1::Drill& drill : task.drills()) {
    if ((drill.fault() == "wrong_gradient" || drill.fault() == "faulty_device") &&
        drill.rank() < std::ssize(ranks))
      miscalculating_.insert(ranks[drill.rank()].id);
  }
}

}  // namespace halfstep::coordinator
