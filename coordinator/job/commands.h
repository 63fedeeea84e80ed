// What people ask of a job. A command is on disk when its call returns, and is carried out at a
// barrier. job_service.proto lists the errors of each. A command that is refused changes nothing.
#pragma once

#include "coordinator/job/transaction.h"

namespace halfstep::coordinator {

// Puts a job that a restarted coordinator has found back in the queue. It waits up to `grace` for
// the workers of these names, which it had before.
void OnRestarted(Transaction& tx, std::span<const std::string> workers, absl::Duration grace);

// Ends the job after a checkpoint, or at once with `skip_checkpoint`.
Status CancelJob(Transaction& tx, bool skip_checkpoint);
// Has the job checkpoint, and give up its workers until it is resumed.
Status PauseJob(Transaction& tx);
// Has the job save its steps so far.
Status RequestCheckpoint(Transaction& tx);
// Has the job write its model. One that has stopped gets workers for that.
Status RequestExport(Transaction& tx, const v1::ExportJobRequest& request);
// Changes the settings of a job that has not ended.
StatusOr<Changes> UpdateJob(Transaction& tx, const v1::Amendment& amendment);
// Queues a job that is paused or has ended, perhaps with other settings or from an earlier step.
StatusOr<Changes> ResumeJob(Transaction& tx, const v1::ResumeJobRequest& request);
// Has the member `worker`, which an operator has cordoned, leave the job.
void CordonMember(Transaction& tx, WorkerId worker, const std::string& name);

// Carries out the pending change of settings. The steps so far must be in a checkpoint, which the
// workers then load under the new settings, just as they would after a fault.
void ApplySettings(Transaction& tx);

// Queues a new job.
void OnSubmitted(Transaction& tx);
// Puts in the history that this many `workers` are to go to the job `job_id`.
void NotePreemption(Transaction& tx, int workers, const std::string& job_id);

}  // namespace halfstep::coordinator
