// How a job comes to its engine.
#pragma once

#include "coordinator/job/transaction.h"

namespace halfstep::coordinator {

// The workers have loaded the job, so a choice that was open falls on their engine.
void ConfirmEngine(Transaction& tx);

// The native engine has refused a job whose choice is open, for a reason `why` that is unsupported.
// Releases the workers, and waits for those of the transformers engine.
void OnNativeEngineDeclined(Transaction& tx, const Status& why);

// Only the engine that wrote `checkpoint` can load it. Returns whether the job's workers have that
// engine. If not, the job has failed, or has released them and waits for others.
bool HasEngineFor(Transaction& tx, const store::v1::Manifest& checkpoint);

// Refuses a resolved `spec` that calls for another engine than `engine`, which wrote the job's
// checkpoints.
Status CheckKeepsEngine(const v1::JobSpec& spec, const std::string& engine);

}  // namespace halfstep::coordinator
