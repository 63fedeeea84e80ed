// How a user's Python script is started as a worker.
#pragma once

#include <string>
#include <vector>

#include "common/files.h"

namespace halfstep::cli {

// Returns whether `job`, as a user named it, is a script and not a job file.
inline bool IsScript(const Path& job) { return job.extension() == ".py"; }

// Refuses a script `job` that is not there, and `arguments` for a `job` that is no script.
Status CheckScript(const Path& job, const std::vector<std::string>& arguments);

// Returns the interpreter that $HALFSTEP_PYTHON names, or else python3 from $PATH.
StatusOr<Path> FindPython();

// Returns the variables, each as NAME=VALUE, that give worker number `local_rank` its `device` and
// its `threads`, as the flags of those names have them. The script sees one GPU at most, so that
// whatever it calls "cuda" is its own.
StatusOr<std::vector<std::string>> ScriptEnvironment(const std::string& device, int threads,
                                                     int local_rank);

}  // namespace halfstep::cli
