#pragma once

#include <absl/functional/function_ref.h>

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "common/spec/parallel_rank.h"
#include "worker/collectives/communicator.h"

namespace halfstep {

// Some stages, in order.
using StageSet = std::vector<int>;

// One rank's communicators in a generation.
class ProcessGroups {
 public:
  // Connects one group. `name` is empty for the whole generation.
  using Connector = absl::FunctionRef<StatusOr<std::unique_ptr<Communicator>>(
      const std::string& name, int rank, int size)>;

  // For ranks that each have the whole model. `all` must outlive this.
  explicit ProcessGroups(Communicator& all)
      : role_{.dp_size = all.size(), .dp_rank = all.rank()},
        all_(&all),
        stage_(&all),
        lane_(owned_.emplace_back(new SoloCommunicator).get()) {}
  // `sharing` has the sets of stages that this rank's stage has parameters in common with.
  static StatusOr<ProcessGroups> Connect(const ParallelRank& role,
                                         const std::set<StageSet>& sharing, Connector connect);

  const ParallelRank& role() const { return role_; }
  Communicator& all() const { return *all_; }
  // Its ranks are the lanes.
  Communicator& stage() const { return *stage_; }
  // Its ranks are the stages.
  Communicator& lane() const { return *lane_; }
  // Every worker of those stages.
  Communicator& sharing(const StageSet& stages) const { return *sharing_.at(stages); }

  // The first error of any of them. Running out of memory comes first, since it ends the others.
  Status status() const;

 private:
  explicit ProcessGroups(const ParallelRank& role) : role_(role) {}

  std::vector<std::unique_ptr<Communicator>> owned_;
  ParallelRank role_;
  Communicator* all_ = nullptr;
  Communicator* stage_ = nullptr;
  Communicator* lane_ = nullptr;
  std::map<StageSet, Communicator*> sharing_;
};

}  // namespace halfstep
