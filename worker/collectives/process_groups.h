#pragma once

#include <absl/functional/function_ref.h>

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "common/spec/parallel_rank.h"
#include "worker/collectives/communicator.h"

namespace halfstep {

// The numbers of some pipeline stages, in rising order.
using StageSet = std::vector<int>;

// One rank's communicators in a generation.
class ProcessGroups {
 public:
  // Connects one group. `name` is empty for the whole generation.
  using Connector = absl::FunctionRef<StatusOr<std::unique_ptr<Communicator>>(
      const std::string& name, int rank, int size)>;

  // Makes the groups for plain data parallelism, where each rank has the whole model. `all` must
  // outlive the groups.
  explicit ProcessGroups(Communicator& all)
      : parallel_{.dp_size = all.size(), .dp_rank = all.rank()},
        all_(&all),
        data_parallel_(&all),
        copies_(&all),
        pipeline_(owned_.emplace_back(new SoloCommunicator).get()) {}
  // Connects every group of the rank `parallel` through `connect`. All ranks must call. `sharing`
  // has the sets of stages with which this rank's stage shares parameters. `shards` is as in
  // FormTask.
  static StatusOr<ProcessGroups> Connect(const ParallelRank& parallel, std::vector<int> shards,
                                         const std::set<StageSet>& sharing, Connector connect);

  const ParallelRank& parallel() const { return parallel_; }
  // Returns the group of every worker in the generation.
  Communicator& all() const { return *all_; }
  // Returns the group of this stage's workers, ranked by dp_rank.
  Communicator& data_parallel() const { return *data_parallel_; }
  // Returns the group of the workers that hold this one's part of the state, ranked by dp_rank.
  Communicator& copies() const { return *copies_; }
  // Returns the lowest dp_rank that holds `shard`. That worker speaks for the shard's copies.
  int FirstHolderOf(int shard) const {
    return static_cast<int>(std::ranges::find(shards_, shard) - shards_.begin());
  }
  // Returns the rank in copies() of the worker `dp_rank`, which must be one of them.
  int CopyRankOf(int dp_rank) const {
    if (shards_.empty()) return dp_rank;
    return static_cast<int>(
        std::count(shards_.begin(), shards_.begin() + dp_rank, parallel_.shard));
  }
  // Returns the group of one worker from each stage that has this dp_rank, ranked by stage.
  Communicator& pipeline() const { return *pipeline_; }
  // Returns the group of every worker of `stages`, which must be a set that Connect was given.
  Communicator& sharing(const StageSet& stages) const { return *sharing_.at(stages); }

  // Returns the first error of any group. Running out of memory comes first, since it ends the
  // others.
  Status status() const;

 private:
  explicit ProcessGroups(const ParallelRank& parallel) : parallel_(parallel) {}

  std::vector<std::unique_ptr<Communicator>> owned_;
  ParallelRank parallel_;
  std::vector<int> shards_;
  Communicator* all_ = nullptr;
  Communicator* data_parallel_ = nullptr;
  Communicator* copies_ = nullptr;
  Communicator* pipeline_ = nullptr;
  std::map<StageSet, Communicator*> sharing_;
};

}  // namespace halfstep
