#pragma once

#include "halfstep/v1/job_spec.pb.h"

namespace halfstep {

// Returns the number of pipeline stages in `spec`, which is 1 by default.
inline int StagesOf(const v1::JobSpec& spec) {
  return spec.workers().has_pipeline_stages() ? spec.workers().pipeline_stages() : 1;
}
// Returns whether a worker of `spec` may hold less than all of the job's state.
inline bool IsSplit(const v1::JobSpec& spec) {
  return StagesOf(spec) > 1 || spec.workers().shard_optimizer();
}

// A rank's place in a generation. A stage is a run of the model's segments. The workers with one
// `dp_rank` (data-parallel rank), one from each stage, form a pipeline with its own micro-batches.
struct ParallelRank {
  int stages = 1;
  int stage = 0;
  int dp_size = 1;
  int dp_rank = 0;
  // Whether the data-parallel ranks of a stage divide its optimizer state.
  bool sharded = false;

  // Places `rank` among `size` workers, stage by stage. `size` is a multiple of the stages.
  static ParallelRank Of(const v1::JobSpec& spec, int rank, int size) {
    const int dp_size = size / StagesOf(spec);
    return {StagesOf(spec), rank / dp_size, dp_size, rank % dp_size,
            spec.workers().shard_optimizer()};
  }

  // Returns the number of workers in the generation.
  int size() const { return stages * dp_size; }
  // Returns this worker's rank in the whole generation.
  int rank() const { return stage * dp_size + dp_rank; }
  bool is_last_stage() const { return stage + 1 == stages; }
  // Returns the number of shards in a stage's optimizer state.
  int shards() const { return sharded ? dp_size : 1; }
  // Returns the shard that this worker holds.
  int shard() const { return sharded ? dp_rank : 0; }
  // Returns the number of distinct parts that the job's state is divided into.
  int parts() const { return stages * shards(); }
  // Returns this worker's part of the state. Workers with the same part are copies of each other.
  int part() const { return stage * shards() + shard(); }
};

}  // namespace halfstep
