// Tells a user's Python script from a job file.
#pragma once

#include <string>
#include <vector>

#include "common/files.h"

namespace halfstep::cli {

// Returns whether `job`, as a user named it, is a script and not a job file.
inline bool IsScript(const Path& job) { return job.extension() == ".py"; }

// Refuses a script `job` that is not there, and `arguments` for a `job` that is no script.
Status CheckScript(const Path& job, const std::vector<std::string>& arguments);

}  // namespace halfstep::cli
