// How a job writes its checkpoints, lets old ones go, and copes with a disk that is full.
#pragma once

#include "coordinator/job/transaction.h"

namespace halfstep::coordinator {

// Refuses a volume without room for one checkpoint and the model, whose sizes are in `formed`.
// Warns if it has no room for all that the job will keep.
Status CheckSpace(Transaction& tx, const worker::v1::Formed& formed);

// Begins a checkpoint of the current step.
void StartSnapshot(Transaction& tx, const JobFacts& facts);
// Moves the checkpoint under way on, if it can: commits one whose shards are written, and abandons
// one whose snapshot was cut short.
void AdvanceCheckpoint(Transaction& tx);
// Gives up the checkpoint under way, unless it is being committed.
void AbandonCheckpoint(Transaction& tx);
// The checkpoint under way is in its place, or has failed with `status`.
void OnCheckpointEnded(Transaction& tx, const Status& status);
// Deletes the checkpoints that the job no longer keeps.
void ExpireCheckpoints(Transaction& tx);

// Has the job keep its workers, whose weights are saved nowhere, and try again after a while. It
// says `why` once, in a warning of this `kind`.
void AwaitDisk(Transaction& tx, const std::string& why, v1::WarningKind kind);

}  // namespace halfstep::coordinator
