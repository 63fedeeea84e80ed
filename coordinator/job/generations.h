// How a job finds what to go on from, and forms a generation of workers that has those weights.
#pragma once

#include "coordinator/job/transaction.h"

namespace halfstep::coordinator {

// Has the job's folder read, unless a checkpoint is under way, which may be the one to go on from.
void ReadFolder(Transaction& tx);
// Takes the answer to ReadFolder.
void OnFolderRead(Transaction& tx, StatusOr<FolderContents> contents);

// Deals ranks and sends each its FormTask. Unless a member holds the state, they all load the
// restore point. If the job cannot go on from that, it fails instead.
void FormGeneration(Transaction& tx);
// Notes what the workers of a FormTask have said of their memory. Returns whether they have refused
// the task for having too few shards, in which case the next generation has more.
bool NeedsMoreShards(Transaction& tx, const TaskOutcome& outcome);

// Whether every rank has loaded the job's own data and model. If not, the job has failed, or the
// newcomer that has others is turned away.
bool CheckLoadedInputs(Transaction& tx, const TaskOutcome& outcome);
// A generation has formed, with sound inputs and equal replicas, so the job runs.
void OnFormed(Transaction& tx, const TaskOutcome& outcome);

}  // namespace halfstep::coordinator
