// What Halfstep asks of the NCCL that it finds. None of this needs NCCL to be installed.
#pragma once

#include <string>

#include "common/status.h"

namespace halfstep {

// Formats NCCL's `version` number: "2.28.3" for 22803.
std::string NcclVersionText(int version);

// Returns an error that says what to do, if NCCL `version` is too old to be used.
Status CheckNcclVersion(int version);

// Gives NCCL's environment variables Halfstep's defaults, where the user has not set them. Call it
// before NCCL is first used, and before other threads may be reading the environment.
void SetNcclDefaults();

}  // namespace halfstep
