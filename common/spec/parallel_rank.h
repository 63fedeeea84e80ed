#pragma once

#include <algorithm>

#include "halfstep/v1/job_spec.pb.h"
#include "halfstep/worker/v1/messages.pb.h"

namespace halfstep {

// Returns the number of pipeline stages in `spec`, which is 1 by default.
inline int StagesOf(const v1::JobSpec& spec) {
  return spec.workers().has_pipeline_stages() ? spec.workers().pipeline_stages() : 1;
}

// Returns whether a worker of `spec` may hold less than all of the job's state.
inline bool IsSplit(const v1::JobSpec& spec) {
  return StagesOf(spec) > 1 || spec.workers().shard_optimizer();
}

// Returns how many shards a stage's optimizer state should have on `dp_size` workers. The job has
// had up to `peak_dp_size` in a stage, so that the default's second copy outlasts the loss of a
// worker. Memory allows no fewer than `fewest` shards, which may leave some with fewer copies.
inline int ShardsFor(const v1::JobSpec& spec, int dp_size, int peak_dp_size, int fewest) {
  constexpr int kWorkersForTwoCopies = 4;
  if (!spec.workers().shard_optimizer()) return 1;
  const int copies = spec.workers().has_shard_copies()      ? spec.workers().shard_copies()
                     : peak_dp_size >= kWorkersForTwoCopies ? 2
                                                            : 1;
  return std::max(1, std::min(dp_size, std::max(fewest, dp_size / copies)));
}

// A rank's place in a generation. A stage is a run of the model's segments. The workers with one
// `dp_rank` (data-parallel rank), one from each stage, form a pipeline with its own micro-batches.
struct ParallelRank {
  int stages = 1;
  int stage = 0;
  int dp_size = 1;
  int dp_rank = 0;
  int shards = 1;  // Of each stage's optimizer state.
  int shard = 0;   // The one that this worker holds.

  // Places `rank` among `size` workers, stage by stage. `size` is a multiple of the stages.
  static ParallelRank Of(const v1::JobSpec& spec, int rank, int size, int shards = 1,
                         int shard = 0) {
    const int dp_size = size / StagesOf(spec);
    return {StagesOf(spec), rank / dp_size, dp_size, rank % dp_size, shards, shard};
  }
  // Returns the place that `form` gives its worker.
  static ParallelRank Of(const worker::v1::FormTask& form) {
    ParallelRank place = Of(form.spec(), form.rank(), form.size());
    if (form.shards().empty()) return place;
    place.shards = std::ranges::max(form.shards()) + 1;
    place.shard = form.shards().at(place.dp_rank);
    return place;
  }

  // Returns the number of workers in the generation.
  int size() const { return stages * dp_size; }
  // Returns this worker's rank in the whole generation.
  int rank() const { return stage * dp_size + dp_rank; }
  bool is_last_stage() const { return stage + 1 == stages; }
  // Returns the number of distinct parts that the job's state is divided into.
  int parts() const { return stages * shards; }
  // Returns this worker's part of the state. Workers with the same part are copies of each other.
  int part() const { return stage * shards + shard; }
  // Returns the number of workers that hold each shard, at the least.
  int fewest_copies() const { return dp_size / shards; }
};

}  // namespace halfstep
