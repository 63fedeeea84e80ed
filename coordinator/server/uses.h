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

// Returns the uses of the unfinished jobs, and of failed ones that need their frozen weights to
// resume. The result is a copy, since the checks touch the disk and so must not hold the core's
// lock.
std::vector<Use> UsesOf(const Cluster& cluster);

// Returns kFailedPrecondition if `path` overlaps what one of `uses` writes. The model's folder does
// not count as written, since people put files of their own beside the model.
Status CheckNotWritten(const Sandbox& sandbox, const std::vector<Use>& uses, const Path& path);
// Returns kFailedPrecondition if `path` overlaps an input of one of `uses`, other than the job
// `except`. Inputs must stay, since a worker that joins a job reads them again.
Status CheckNotRead(const Sandbox& sandbox, const std::vector<Use>& uses, const Path& path,
                    const std::string& except = "");

}  // namespace halfstep::coordinator
