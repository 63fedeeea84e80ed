#include "worker/collectives/process_groups.h"

#include <fmt/format.h>

#include <algorithm>

namespace halfstep {

// Every rank joins its groups in one order, so none waits for another that is waiting for it.
StatusOr<ProcessGroups> ProcessGroups::Connect(const ParallelRank& parallel,
                                               std::vector<int> shards,
                                               const std::set<StageSet>& sharing,
                                               Connector connect) {
  ProcessGroups groups(parallel);
  groups.shards_ = std::move(shards);
  const auto join = [&](const std::string& name, int rank, int size) -> StatusOr<Communicator*> {
    if (groups.all_ != nullptr && size == parallel.size()) return groups.all_;
    HS_ASSIGN_OR_RETURN(std::unique_ptr<Communicator> communicator, connect(name, rank, size));
    return groups.owned_.emplace_back(std::move(communicator)).get();
  };
  HS_ASSIGN_OR_RETURN(groups.all_, join("", parallel.rank(), parallel.size()));
  HS_ASSIGN_OR_RETURN(groups.data_parallel_, join(fmt::format("stage-{}", parallel.stage),
                                                  parallel.dp_rank, parallel.dp_size));
  groups.copies_ = groups.data_parallel_;
  if (parallel.shards > 1) {
    HS_ASSIGN_OR_RETURN(groups.copies_, join(fmt::format("part-{}", parallel.part()),
                                             groups.CopyRankOf(parallel.dp_rank),
                                             groups.CopyRankOf(parallel.dp_size)));
  }
  HS_ASSIGN_OR_RETURN(groups.pipeline_, join(fmt::format("lane-{}", parallel.dp_rank),
                                             parallel.stage, parallel.stages));
  for (const StageSet& stages : sharing) {
    const auto place = static_cast<int>(std::ranges::find(stages, parallel.stage) - stages.begin());
    HS_ASSIGN_OR_RETURN(groups.sharing_[stages],
                        join(fmt::format("stages-{}", fmt::join(stages, "-")),
                             place * parallel.dp_size + parallel.dp_rank,
                             static_cast<int>(stages.size()) * parallel.dp_size));
  }
  return groups;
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
