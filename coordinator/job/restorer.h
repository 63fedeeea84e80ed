#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "coordinator/effects.h"

namespace halfstep::coordinator {

// The newest checkpoint that a job can load, or none if the job is to start afresh.
using RestorePoint = std::optional<store::v1::Manifest>;

// Owns the point that a job goes on from when no worker holds its weights, and all that the job
// must remember through a rollback.
//
//   Unread -> Listing -> Ready or Failed -> Unread
//
// A restore point is used for one generation, and then read anew, since the folder may have
// changed.
//
// Invariant: a rollback that is on trial has yet to set any checkpoint aside.
class Restorer {
 public:
  enum class State : uint8_t {
    kUnread,
    kListing,  // The job's folder is being read.
    kReady,
    kFailed,  // The folder cannot be read, or has only damaged checkpoints.
  };

  // Takes its part of a stored or a new record.
  explicit Restorer(const store::v1::JobRecord& record) : setbacks_(record.setbacks()) {}
  // Overwrites `record`'s setbacks.
  void WriteTo(store::v1::JobRecord& record) const { *record.mutable_setbacks() = setbacks_; }
  // An error that names the invariant, if one is broken.
  Status CheckInvariants() const;

  State state() const;
  // When Ready or Failed: the restore point, or why there is none.
  const StatusOr<RestorePoint>& point() const { return *point_; }
  // The room on the volume when the folder was last read.
  int64_t free_bytes() const { return free_bytes_; }
  // The rollbacks so far, and the samples that are passed over. Its divergences are not kept up.
  const store::v1::Setbacks& setbacks() const { return setbacks_; }

  // Begins to read the folder. Returns the part of the order that says which checkpoints a rollback
  // sets aside. Of those that automatic rollbacks set aside, `keep` stay.
  OpenFolder BeginListing(int keep);
  // The folder has been read, and any later checkpoints set aside. `attempt` is the job's last.
  void OnListed(StatusOr<RestorePoint> point, int64_t free_bytes, int64_t attempt);
  // The folder could not be read.
  void OnListingFailed(const Status& why);
  // Forgets the restore point.
  void Invalidate() { point_.reset(); }

  // Notes samples that the job passes over, now and after any rollback.
  void PassOver(const v1::Samples& samples);
  // Notes a rollback that the fault policy has planned.
  void RollBack(const v1::RollbackEvent& rollback);
  // Notes a rollback for a spike, which comes after `earlier` others that got the job no further.
  void RollBackSpike(const v1::RollbackEvent& rollback, int earlier);
  // Goes back as `rollback` says, and counts it against no limit.
  void GoBack(const v1::RollbackEvent& rollback);
  // Says why the next generation may find itself at an earlier step than the history.
  void ExplainRollback(std::string reason) { rollback_reason_ = std::move(reason); }
  // Notes a resume. One `from_step` is a rollback, on trial until workers have loaded the job.
  // Whoever resumes a job that `failed` has changed what failed, so its samples get another try.
  void OnResumed(std::optional<int64_t> from_step, bool failed);
  // Sets the step before which the job never rolls back, since the steps up to it were trained
  // under settings that worked.
  void SetEarliestStep(int64_t step) { setbacks_.set_earliest_step(step); }
  // A generation has formed, so any trial is passed. Returns the reason that ExplainRollback gave.
  std::string OnFormed();
  // The job has stopped, so a rollback that is still on trial is undone.
  void OnStopped();

 private:
  store::v1::Setbacks setbacks_;
  bool listing_ = false;
  std::optional<StatusOr<RestorePoint>> point_;
  int64_t free_bytes_ = 0;
  std::string rollback_reason_;
};

}  // namespace halfstep::coordinator
