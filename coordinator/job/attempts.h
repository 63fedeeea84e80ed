// What a job does about an attempt: its plan, its verdict, and the rollback that it may call for.
#pragma once

#include "coordinator/job/transaction.h"

namespace halfstep::coordinator {

// Sends the workers the next attempt.
void StartAttempt(Transaction& tx);
// Judges an attempt on which every rank has reported, and records the verdict. The verdict is held
// at the barrier, so that it can travel with the next plan.
void OnAttemptReported(Transaction& tx, const TaskOutcome& outcome);
// Takes the requests that a script has made in place of an attempt.
void OnAttemptDeferred(Transaction& tx, const TaskOutcome& outcome);
// Carries out the rollback that the last verdict has called for.
void RollBack(Transaction& tx);
// Warns of the drills that were planned for attempts after the job's last.
void WarnOfDrillsLeft(Transaction& tx);

}  // namespace halfstep::coordinator
