#pragma once

#include <absl/time/time.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/effects.h"

namespace halfstep::coordinator {

// A job that cannot save its steps keeps its workers, and tries again this often.
inline constexpr absl::Duration kSaveRetryInterval = absl::Seconds(3);

// A checkpoint on its way from the snapshot to its place, while training goes on.
struct PendingCheckpoint {
  worker::v1::TaskId task;  // The snapshot's.
  Path staging;             // Where workers write their shards.
  store::v1::Manifest manifest;
  std::map<WorkerId, std::string> writers;  // The names of those whose shards are not yet on disk.
  bool answers_command = false;  // It began after the `halfstep checkpoint` that is pending.
  bool sets_aside = false;       // Its weights look broken, so no resume is to start from it.

  // The step whose state it holds.
  int64_t step() const { return manifest.state().step(); }
};

// Owns the checkpoint that a job has under way, and what the job does after one has failed.
//
//   Idle -> Snapshotting -> Writing -> Committing -> Idle
//
// Invariants: one checkpoint is under way at a time, which bounds the memory and the space that
// they take. It is committed only when every writer has reported, and cannot be abandoned after
// that.
class Checkpointer {
 public:
  enum class State : uint8_t {
    kIdle,
    kSnapshotting,  // Its task has not ended, so the replicas have yet to be found equal.
    kWriting,       // Workers write their shards.
    kCommitting,    // The coordinator moves it into place.
  };

  // An error that names the invariant, if one is broken.
  Status CheckInvariants() const;

  State state() const { return state_; }
  // Null while it is idle.
  const PendingCheckpoint* pending() const { return pending_ ? &*pending_ : nullptr; }
  // Whether the checkpoint under way waits for this worker's shard.
  bool AwaitsWriter(WorkerId worker) const {
    return pending_ && pending_->writers.contains(worker);
  }

  // Begins a checkpoint, whose snapshot task is about to start.
  void Begin(PendingCheckpoint checkpoint);
  // Takes a worker's report on the snapshot, or on the writing that followed. Any other is ignored.
  void OnReport(WorkerId from, const worker::v1::Report& report);
  // The snapshot's task has ended, with replicas that are equal.
  void OnSnapshotTaken() { state_ = State::kWriting; }
  // Once no writer is left: begins to commit, and returns the manifest. Otherwise the first error
  // that a writer had, after which the caller must call Finish.
  StatusOr<store::v1::Manifest> BeginCommit();
  // Ends the checkpoint under way, well or badly, and returns it.
  PendingCheckpoint Finish();
  // A new `halfstep checkpoint` has come, which asks for later steps than the checkpoint under way
  // has.
  void OnCommand();

  // Returns the step of the last checkpoint that could not be written, which is not tried again, or
  // 0. `is_last_chance` says that the workers with the weights are leaving. Then an earlier failure
  // does not count, since the disk may have room by now.
  int64_t FailedStep(bool is_last_chance) const {
    return is_last_chance && !failed_at_last_chance_ ? 0 : failed_step_;
  }
  // Notes that the checkpoint at `step` could not be written.
  void OnFailed(int64_t step, bool was_last_chance) {
    failed_step_ = step;
    failed_at_last_chance_ = was_last_chance;
  }
  // Lets the step that failed be tried again.
  void ForgetFailedStep() { failed_step_ = 0; }
  // Whether the job must not let go of its workers until it has saved, and has said so.
  bool awaits_disk() const { return awaits_disk_; }
  // Whether the next try at saving must still wait.
  bool backing_off() const { return retry_delay_ > absl::ZeroDuration(); }
  // Has the job try to save again after a while. Returns whether it was not already doing so.
  bool AwaitDisk();
  // Notes that a checkpoint has been written. Returns whether the job was waiting for that.
  bool OnDiskRecovered();
  // Forgets all failures, so that the next checkpoint that is owed is tried at once.
  void ForgetFailures();
  // Lets time pass.
  void OnTick(absl::Duration elapsed);

 private:
  State state_ = State::kIdle;
  std::optional<PendingCheckpoint> pending_;
  Status writer_error_;
  int64_t failed_step_ = 0;
  bool failed_at_last_chance_ = false;
  bool awaits_disk_ = false;
  absl::Duration retry_delay_;
};

}  // namespace halfstep::coordinator
