// The tasks that use a job's weights without changing them: validations, samples and comparisons.
#pragma once

#include <vector>

#include "coordinator/job/transaction.h"

namespace halfstep::coordinator {

// Starts `task`, with no more samples at once than have been found to fit.
void StartEvaluation(Transaction& tx, worker::v1::EvaluateTask task);
// Starts a validation of the mean of the checkpoints `average`, or with none, of the current
// weights.
void StartValidation(Transaction& tx, const std::vector<int64_t>& average = {});
// Takes the scores of a validation.
void OnValidated(Transaction& tx, const TaskOutcome& outcome);
// An evaluation has run out of memory. It is tried again on fewer samples at once, or the job
// fails.
void OnEvaluationShortOfMemory(Transaction& tx, const TaskOutcome& outcome);

// Has the workers answer the job's prompts.
void StartSampling(Transaction& tx);
// Takes the answers. If there are none, the job warns and goes on.
void OnSampled(Transaction& tx, const TaskOutcome& outcome);

// Has the workers report the digests of their replicas.
void StartComparison(Transaction& tx);

}  // namespace halfstep::coordinator
