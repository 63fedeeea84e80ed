#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "common/status.h"
#include "coordinator/effects.h"
#include "halfstep/store/v1/checkpoint.pb.h"

namespace halfstep::coordinator {

// Which checkpoints a job has, which to resume from, and which to let go. The folder is the truth:
// the ledger is read from it whenever the job needs a checkpoint.
class CheckpointIndex {
 public:
  // Returns the newest checkpoint that is not known to be damaged, or none if the folder has none.
  // If it has only damaged ones that is an error, never a silent fresh start.
  StatusOr<std::optional<store::v1::Manifest>> Open(FoundCheckpoints found);

  void MarkDamaged(int64_t step, Status why) { damaged_[step] = std::move(why); }
  // Forgets the damaged checkpoints, and returns them with their faults.
  std::map<int64_t, Status> TakeDamaged();

  // Records a committed checkpoint.
  void Add(const store::v1::TrainingState& state);
  // Forgets the old checkpoints that no longer fit in `keep`, and returns them. These stay besides:
  // the best, those in `needed`, and the last from before `first_troubled_step`, if that is not 0.
  std::vector<int64_t> Expire(int keep, const std::vector<int64_t>& needed,
                              int64_t first_troubled_step);

  const std::set<int64_t>& steps() const { return steps_; }
  // The checkpoint that early stopping counts as the best. Otherwise, of those that were validated
  // on the newest one's data, the first with the lowest loss.
  std::optional<int64_t> best() const;
  // The state of the checkpoint with the lowest such loss, or null if none was validated.
  const store::v1::TrainingState* lowest_loss() const;

 private:
  std::set<int64_t> steps_;
  std::map<int64_t, store::v1::TrainingState> states_;  // Of those whose manifests could be read.
  std::map<int64_t, Status> damaged_;
};

}  // namespace halfstep::coordinator
