#pragma once

#include <set>
#include <span>
#include <string>

#include "halfstep/v1/history.pb.h"
#include "halfstep/v1/job_spec.pb.h"

namespace halfstep::coordinator {

// Which setting to change about an attempt that was not applied, or nothing if the job is dealing
// with it at no cost. `scale_helps` says that the policy is lowering a scale for it. What saves
// memory depends on the engine, which gives its own `memory_advice`.
std::string Advise(const v1::JobSpec& spec, const v1::AttemptEvent& attempt, bool scale_helps,
                   const std::string& memory_advice);

// The same advice as arguments for `halfstep resume`, for the attempt that a job failed on.
// `memory_settings` are the engine's. `first_faulty_step` is 0 outside a fault episode.
v1::Recovery SuggestRecovery(const v1::JobSpec& spec, const v1::AttemptEvent& attempt,
                             std::span<const std::string> memory_settings,
                             const std::set<int64_t>& checkpoints, int64_t first_faulty_step);

}  // namespace halfstep::coordinator
