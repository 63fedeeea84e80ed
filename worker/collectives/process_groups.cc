#include "worker/collectives/process_groups.h"

#include <fmt/format.h>

#include <algorithm>

namespace halfstep {

// Every rank joins its groups in one order, so none waits for another that is waiting for it.
StatusOr<ProcessGroups> ProcessGroups::Connect(const ParallelRank& role,
                                               const std::set<StageSet>& sharing,
                                               Connector connect) {
  ProcessGroups team(role);
  const auto join = [&](const std::string& name, int rank, int size) -> StatusOr<Communicator*> {
    if (team.all_ != nullptr && size == role.size()) return team.all_;
    HS_ASSIGN_OR_RETURN(std::unique_ptr<Communicator> communicator, connect(name, rank, size));
    return team.owned_.emplace_back(std::move(communicator)).get();
  };
  HS_ASSIGN_OR_RETURN(team.all_, join("", role.rank(), role.size()));
  HS_ASSIGN_OR_RETURN(team.stage_,
                      join(fmt::format("stage-{}", role.stage), role.dp_rank, role.dp_size));
  HS_ASSIGN_OR_RETURN(team.lane_,
                      join(fmt::format("lane-{}", role.dp_rank), role.stage, role.stages));
  for (const StageSet& stages : sharing) {
    const auto place = static_cast<int>(std::ranges::find(stages, role.stage) - stages.begin());
    HS_ASSIGN_OR_RETURN(
        team.sharing_[stages],
        join(fmt::format("stages-{}", fmt::join(stages, "-")), place * role.dp_size + role.dp_rank,
             static_cast<int>(stages.size()) * role.dp_size));
  }
  return team;
}

Status ProcessGroups::status() const {
  Status status = all_->status();
  for (const auto& communicator : owned_) {
    const Status own = communicator->status();
    if (status.ok() || absl::IsResourceExhausted(own)) status = own;
  }
  return status;
}

}  // namespace halfstep
