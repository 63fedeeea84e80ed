// The core's effects on the shared volume. They block, so the event loop gives them a thread of
// their own.
#pragma once

#include "common/sandbox.h"
#include "coordinator/effects.h"

namespace halfstep::coordinator {

// Prepares a job's folder, and returns its checkpoints' manifests and its free space. Checkpoints
// after `open.last_step` are left out, and set aside unless `open.tentative`.
StatusOr<FolderContents> CarryOut(const OpenFolder& open);
// Moves a staged checkpoint or export to its destination, and clears the staging area.
Status CarryOut(const Commit& commit);
// Moves `retire.from`, if it exists, out of the way, and deletes it unless `retire.keep`.
Status CarryOut(const Retire& retire);

// Refuses a `folder` through whose links a job would write off the volume or its owner's part of
// that, if `sandbox` confines.
Status CheckWritable(const Sandbox& sandbox, const JobFolder& folder);
// Removes what a job wrote, and its folder if that leaves it empty.
Status RemoveJobFiles(const Sandbox& sandbox, const v1::Job& job);

}  // namespace halfstep::coordinator
