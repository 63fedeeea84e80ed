#pragma once

#include <map>
#include <string>

#include "coordinator/effects.h"

namespace halfstep::coordinator {

// A checkpoint on its way from the snapshot to its place, while training goes on.
class PendingCheckpoint {
 public:
  enum class Stage : uint8_t {
    kSnapshot,  // Its task has not ended, so the replicas have yet to be found equal.
    kWriting,
    kCommitting,  // Past stopping.
  };

  // `writers` are the members' names.
  PendingCheckpoint(worker::v1::TaskId task, Path staging, const v1::JobSpec& spec,
                    const store::v1::TrainingState& state, std::map<WorkerId, std::string> writers);

  const store::v1::TrainingState& state() const { return manifest_.state(); }
  const Path& staging() const { return staging_; }
  // Those whose files are not yet on disk.
  const std::map<WorkerId, std::string>& writers() const { return writers_; }

  // Takes a report on the task, or on the writing that followed. Any other changes nothing.
  void OnReport(WorkerId from, const worker::v1::Report& report);
  // Once no writer is left.
  StatusOr<store::v1::Manifest> Finish();

  Stage stage = Stage::kSnapshot;
  bool answers_command = false;
  bool sets_aside = false;  // Its weights look broken, so no resume is to start from it.

 private:
  const worker::v1::TaskId task_;
  const Path staging_;
  store::v1::Manifest manifest_;
  std::map<WorkerId, std::string> writers_;
  Status error_;
};

}  // namespace halfstep::coordinator
