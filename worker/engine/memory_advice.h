// What would make a job take less of the native engine's memory.
#pragma once

#include <string>
#include <vector>

#include "halfstep/v1/job_spec.pb.h"

namespace halfstep {

// The changes to the resolved `spec` that would save memory, in words.
std::string MemoryAdvice(const v1::JobSpec& spec);
// The first of those that a resume can make, as arguments for `--set`. Empty if none is left.
std::vector<std::string> MemorySettings(const v1::JobSpec& spec);

}  // namespace halfstep
