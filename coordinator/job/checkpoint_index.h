#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "coordinator/effects.h"

namespace halfstep::coordinator {

// Owns what a job knows of its committed checkpoints: which it has, which to resume from, and which
// to let go. The folder is the truth, and the index is read from it whenever the job needs to load.
//
// The API shows a list of them, which changes only on Publish. So a job that cannot read its
// folder, or whose workers have yet to accept a resume, goes on showing the checkpoints that it
// had.
//
// Invariant: the published list is in rising order, and the best checkpoint is on it.
class CheckpointIndex {
 public:
  // Takes the published list from a stored or a new record.
  explicit CheckpointIndex(const store::v1::JobRecord& record);
  // Overwrites its part of `record`.
  void WriteTo(store::v1::JobRecord& record) const;
  // An error that names the invariant, if one is broken.
  Status CheckInvariants() const;

  // The steps of the checkpoints that the API shows, oldest first.
  const std::vector<int64_t>& published() const { return published_; }
  // The newest of those, or 0.
  int64_t saved_step() const { return published_.empty() ? 0 : published_.back(); }
  // The steps of the checkpoints that are not known to be damaged.
  const std::set<int64_t>& steps() const { return steps_; }
  // The checkpoint that early stopping counts as the best, or else the one with the lowest
  // validation loss.
  std::optional<int64_t> best() const;
  // The best checkpoint as the job shows it, which is known while the job is stopped too.
  std::optional<int64_t> published_best() const { return published_best_; }
  // Of the checkpoints that were validated on the newest one's data: the state of the first with
  // the lowest loss. Null if there is none.
  const store::v1::TrainingState* lowest_loss() const;

  // Returns the newest checkpoint that is not known to be damaged, or none if the folder has none.
  // If it has only damaged ones that is an error, never a silent fresh start.
  StatusOr<std::optional<store::v1::Manifest>> Open(FoundCheckpoints found);
  // Forgets all but the published list, as the job stops.
  void Close();
  // Makes the API show the checkpoints that the index has now.
  void Publish();

  // Notes that a checkpoint cannot be loaded, so that Open passes it by.
  void MarkDamaged(int64_t step, Status why) { damaged_[step] = std::move(why); }
  // Forgets the damaged checkpoints, and returns them with their faults.
  std::map<int64_t, Status> TakeDamaged();

  // Records a committed checkpoint. Old ones are then owed an expiry.
  void Add(const store::v1::TrainingState& state);
  // Whether a checkpoint has been added since the last Expire or CancelExpiry.
  bool owes_expiry() const { return owes_expiry_; }
  // Keeps the old checkpoints until another is added, since the newest has not been trained from.
  void CancelExpiry() { owes_expiry_ = false; }
  // Forgets the old checkpoints that no longer fit in `keep`, and returns them. These stay besides:
  // the best, those in `needed`, and the last from before `first_faulty_step`, if that is not 0.
  std::vector<int64_t> Expire(int keep, const std::vector<int64_t>& needed,
                              int64_t first_faulty_step);

 private:
  std::vector<int64_t> published_;
  std::optional<int64_t> published_best_;
  std::set<int64_t> steps_;
  std::map<int64_t, store::v1::TrainingState> states_;  // Of those whose manifests could be read.
  std::map<int64_t, Status> damaged_;
  bool owes_expiry_ = false;
};

}  // namespace halfstep::coordinator
