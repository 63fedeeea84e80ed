// The core's effects on the shared volume. They block, so the shell gives them a thread of their
// own.
#pragma once

#include "common/sandbox.h"
#include "coordinator/effects.h"

namespace halfstep::coordinator {

StatusOr<FolderContents> CarryOut(const OpenFolder& open);
Status CarryOut(const Commit& commit);
Status CarryOut(const Retire& retire);

// In a sandbox that confines, refuses a folder through whose links a job would write off the
// volume.
Status CheckWritable(const Sandbox& sandbox, const JobFolder& folder);
// Removes what a job wrote, and its folder if that leaves it empty.
Status RemoveJobFiles(const Sandbox& sandbox, const v1::Job& job);

}  // namespace halfstep::coordinator
