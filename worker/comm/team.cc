#include "worker/comm/team.h"

#include <fmt/format.h>

#include <algorithm>

namespace halfstep {

// Every rank joins its groups in one order, so none waits for another that is waiting for it.
StatusOr<Team> Team::Connect(const Role& role, const std::set<StageSet>& sharing,
                             Connector connect) {
  Team team(role);
  const auto join = [&](const std::string& name, int rank, int size) -> StatusOr<Communicator*> {
    if (team.all_ != nullptr && size == role.size()) return team.all_;
    HS_ASSIGN_OR_RETURN(std::unique_ptr<Communicator> communicator, connect(name, rank, size));
    return team.owned_.emplace_back(std::move(communicator)).get();
  };
  HS_ASSIGN_OR_RETURN(team.all_, join("", role.rank(), role.size()));
  HS_ASSIGN_OR_RETURN(team.stage_,
                      join(fmt::format("stage-{}", role.stage), role.lane, role.lanes));
  HS_ASSIGN_OR_RETURN(team.lane_, join(fmt::format("lane-{}", role.lane), role.stage, role.stages));
  for (const StageSet& stages : sharing) {
    const auto place = static_cast<int>(std::ranges::find(stages, role.stage) - stages.begin());
    HS_ASSIGN_OR_RETURN(
        team.sharing_[stages],
        join(fmt::format("stages-{}", fmt::join(stages, "-")), place * role.lanes + role.lane,
             static_cast<int>(stages.size()) * role.lanes));
  }
  return team;
}

Status Team::status() const {
  Status status = all_->status();
  for (const auto& communicator : owned_) {
    const Status own = communicator->status();
    if (status.ok() || absl::IsResourceExhausted(own)) status = own;
  }
  return status;
}

}  // namespace halfstep
