// What a job's training makes of validations, a script's requests and generated samples.
#pragma once

#include "coordinator/training/evidence.h"
#include "halfstep/store/v1/checkpoint.pb.h"

namespace halfstep::coordinator {

// Notes a validation in `state`, and returns its line for the history. `averaged` is the number of
// checkpoints whose mean was scored, or 0 for the current weights.
v1::ValidationEvent RecordValidation(const v1::JobSpec& spec, Reports reports, int averaged,
                                     store::v1::TrainingState& state);

// Notes in `state` all that any rank of a script has asked for after the current step.
void RecordRequests(Reports reports, store::v1::TrainingState& state);

// Makes early stopping start again, as if nothing had been validated.
void ForgetBestScore(store::v1::TrainingState& state);

// The history's line for the answers that were generated at `step`.
v1::SampleEvent DescribeSample(const v1::JobSpec& spec, int64_t step,
                               const v1::Generated& generated);

}  // namespace halfstep::coordinator
