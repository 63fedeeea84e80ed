#pragma once

#include "halfstep/v1/job_spec.pb.h"

namespace halfstep {

inline int StagesOf(const v1::JobSpec& spec) {
  return spec.workers().has_pipeline_stages() ? spec.workers().pipeline_stages() : 1;
}
// Whether a worker may hold less than all of the job's state.
inline bool IsSplit(const v1::JobSpec& spec) {
  return StagesOf(spec) > 1 || spec.workers().shard_optimizer();
}

// A rank's place in a generation. A stage is a run of the model's segments. A lane is one worker of
// each stage, and has micro-batches of its own.
struct ParallelRank {
  int stages = 1;
  int stage = 0;
  int dp_size = 1;
  int dp_rank = 0;
  bool sharded = false;

  // `size` is a multiple of the stages.
  static ParallelRank Of(const v1::JobSpec& spec, int rank, int size) {
    const int dp_size = size / StagesOf(spec);
    return {StagesOf(spec), rank / dp_size, dp_size, rank % dp_size,
            spec.workers().shard_optimizer()};
  }

  int size() const { return stages * dp_size; }
  int rank() const { return stage * dp_size + dp_rank; }
  bool is_last_stage() const { return stage + 1 == stages; }
  int shards() const { return sharded ? dp_size : 1; }
  int shard() const { return sharded ? dp_rank : 0; }
  // The state is in this many parts. Workers with the same part are copies of each other.
  int parts() const { return stages * shards(); }
  int part() const { return stage * shards() + shard(); }
};

}  // namespace halfstep
