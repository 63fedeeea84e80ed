#pragma once

#include <algorithm>
#include <set>
#include <vector>

#include "worker/collectives/process_groups.h"
#include "worker/engine/nn/model.h"

namespace halfstep {

// Where one stage's trained parameters lie in its flat buffers: in the order that the backward pass
// completes their gradients, so that what is ready to exchange is always a prefix. Those that other
// stages have too come last.
struct ParameterLayout {
  // One parameter, and its elements in the flat buffers.
  struct Placement {
    Parameter* parameter;
    Range range;
    // True if no earlier stage has the parameter. This stage then counts its norm and saves it.
    bool primary;
  };

  // Gradients that are complete at once, and are summed over the same workers.
  struct Run {
    int64_t segment;  // After whose backward pass.
    Range range;
    Range placements;
    StageSet stages;  // Empty if only this one has them.
  };

  // Some of this shard's chunks, and the first's number among those of the whole model.
  struct Span {
    Range chunks;
    int64_t first_row;
  };

  // Lays out the stage and the shard of `model` that `parallel` names. `optimizer` is resolved.
  static StatusOr<ParameterLayout> Make(const Model& model, const v1::OptimizerSpec& optimizer,
                                        const ParallelRank& parallel);

  // Returns the elements of the flat buffers that `shard` owns.
  Range ShardRange(int shard) const { return {shard_starts[shard], shard_starts[shard + 1]}; }
  // Returns each set of stages with which this stage shares trained parameters.
  std::set<StageSet> sharing() const;

  // The model's segments that this stage runs.
  Range segments;
  int64_t size = 0;  // Of a buffer that has the whole stage.
  std::vector<Placement> placements;
  std::vector<Run> runs;
  std::vector<Placement> frozen;  // With no ranges.

  // Shards are cut between chunks, so that they cannot change a norm.
  std::vector<int64_t> shard_starts;
  // The elements that this rank's shard owns.
  Range own;
  std::vector<kernels::Chunk> chunks;        // This shard's, counted from its start.
  std::vector<Span> spans;                   // Of those that are primary.
  std::vector<const Parameter*> row_owners;  // For each chunk of the whole model.
};

// Returns the intersection of `a` and `b`, which may be empty.
inline Range Overlap(Range a, Range b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

}  // namespace halfstep
