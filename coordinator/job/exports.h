// How a job checks its weights, and exports them as its model.
#pragma once

#include "coordinator/job/transaction.h"

namespace halfstep::coordinator {

// Has the workers score the current weights on a few training samples.
void StartWeightCheck(Transaction& tx);
// Takes that score. Weights that look broken fail the job if it is at its end, and otherwise only
// the export that was asked for.
void OnWeightsChecked(Transaction& tx, const TaskOutcome& outcome);

// Has a worker write the model. An export that `is_final` ends the job.
void StartExport(Transaction& tx, bool is_final);
// Has the files that the worker wrote moved into the job's model folder.
void CommitExport(Transaction& tx, const worker::v1::Saved& saved);
// The export under way is in its place, or has failed with `status`.
void OnExportEnded(Transaction& tx, const Status& status);
// Takes the place of an export when the model is the only copy of the job's best weights.
void KeepModel(Transaction& tx, bool is_final);

}  // namespace halfstep::coordinator
