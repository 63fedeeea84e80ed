#pragma once

#include "cli/rpc/connection.h"
#include "common/files.h"

namespace halfstep::cli {

// Refuses `spec` if only this machine has its data, and says which commands would upload the data.
// Relative paths are looked for beside `job_file`, and then in the working directory.
Status CheckDataIsOnVolume(Connection& connection, const Path& job_file, const v1::JobSpec& spec);

}  // namespace halfstep::cli
