#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "common/status.h"
#include "halfstep/v1/checkpoint.pb.h"

namespace halfstep::coordinator {

// The checkpoints in a job's folder by step, each with its manifest or why that cannot be read.
using FoundCheckpoints = std::map<int64_t, StatusOr<v1::Manifest>>;

struct FolderContents {
  FoundCheckpoints checkpoints;
  int64_t free_bytes = INT64_MAX;
};

// Which checkpoints a job has, which to resume from, and which to let go. The folder is the truth:
// the ledger is read from it whenever the job needs a checkpoint.
class Ledger {
 public:
  // Returns the newest checkpoint that is not known to be damaged, or none if the folder has none.
  // If it has only damaged ones that is an error, never a silent fresh start.
  StatusOr<std::optional<v1::Manifest>> Open(FoundCheckpoints found);

  void MarkDamaged(int64_t step, Status why) { damaged_[step] = std::move(why); }
  // Forgets the damaged checkpoints, and returns them with their faults.
  std::map<int64_t, Status> TakeDamaged();

  // Records a committed checkpoint, and returns the old ones that no longer fit in `keep`. The best
  // stays besides, and so does the last one from before `first_troubled_step`, if that is not 0.
  std::vector<int64_t> Add(const v1::TrainingState& state, int keep, int64_t first_troubled_step);

  const std::set<int64_t>& steps() const { return steps_; }
  // Of those that were validated, the first with the lowest loss.
  std::optional<int64_t> best() const;

 private:
  void Enter(const v1::TrainingState& state);

  std::set<int64_t> steps_;
  std::set<std::pair<double, int64_t>> scores_;  // Validation losses, each with its step.
  std::map<int64_t, Status> damaged_;
};

}  // namespace halfstep::coordinator
