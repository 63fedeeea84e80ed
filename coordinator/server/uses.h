// What unfinished jobs need of the volume, so that nothing takes it from under them.

#pragma once

#include <string>
#include <vector>

#include "common/sandbox.h"
#include "coordinator/cluster/cluster.h"

namespace halfstep::coordinator {

// Where one job writes and reads.
struct Use {
  std::string id;
  std::string folder;
  std::vector<std::string> inputs;
  bool failed = false;  // The job writes nothing, and needs `inputs` only to be resumed.
};

// A copy, since the checks touch the disk and so must not hold the core's lock.
std::vector<Use> UsesOf(const Cluster& cluster);

// These refuse, with kFailedPrecondition, to have `path` or anything in it changed. The model's
// folder does not count as written, since people put files of their own beside the model.
Status CheckNotWritten(const Sandbox& sandbox, const std::vector<Use>& uses, const Path& path);
// A worker that joins a job reads its inputs again. The job `except` is not asked.
Status CheckNotRead(const Sandbox& sandbox, const std::vector<Use>& uses, const Path& path,
                    const std::string& except = "");

}  // namespace halfstep::coordinator
