#pragma once

#include <set>
#include <string>

#include "halfstep/v1/history.pb.h"
#include "halfstep/v1/job_spec.pb.h"

namespace halfstep::coordinator {

// Which setting to change about an attempt that was not applied, or nothing if the job is dealing
// with it at no cost. `scale_helps` says that the policy is lowering a scale for it.
std::string Advise(const v1::JobSpec& spec, const v1::AttemptEvent& attempt, bool scale_helps);

// Which settings would save memory.
std::string AboutMemory(const v1::JobSpec& spec);

// The same advice as arguments for `halfstep resume`, for the attempt that a job failed on.
// `first_troubled_step` is 0 outside a spell of trouble.
v1::Recovery SuggestRecovery(const v1::JobSpec& spec, const v1::AttemptEvent& attempt,
                             const std::set<int64_t>& checkpoints, int64_t first_troubled_step);

}  // namespace halfstep::coordinator
