// The core's effects on the shared volume. They block, so the shell gives them a thread of their
// own.
#pragma once

#include "coordinator/core/effects.h"
#include "coordinator/core/ledger.h"

namespace halfstep::coordinator {

StatusOr<FolderContents> CarryOut(const OpenFolder& open);
Status CarryOut(const Commit& commit);
Status CarryOut(const Retire& retire);

}  // namespace halfstep::coordinator
