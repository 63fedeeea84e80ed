// How a job comes to its end.
//
// Invariant: a job lets go of sound weights only once they are saved, unless it is cancelled with
// `skip_checkpoint`.
#pragma once

#include "coordinator/job/transaction.h"

namespace halfstep::coordinator {

// Decides that the job ends in `state`, once the steps that its workers hold are saved. A job whose
// settings are on trial after a `set` goes back to the earlier ones instead. For weights that are
// not to be saved, call Transaction::ForgetReplicas first.
void EndJob(Transaction& tx, v1::JobState state, const Status& why = OkStatus(),
            const v1::Recovery* recovery = nullptr);

// EndJob, for a failure.
inline void FailJob(Transaction& tx, const Status& why) { EndJob(tx, v1::JOB_STATE_FAILED, why); }

// Puts the job in the state that a command or its end asks for, and releases its workers. The
// caller has seen to it that no file is owed.
void StopJob(Transaction& tx);

}  // namespace halfstep::coordinator
