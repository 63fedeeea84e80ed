#pragma once

#include <span>
#include <string>

#include "common/spec/remotes.h"
#include "coordinator/archive/rclone.h"

namespace halfstep::coordinator {

// Makes the copies of `inputs` that are not there yet. A copy appears only when it is whole, and is
// never made again, so a job does not see later changes on the remote. Refuses a source that is
// not under `remotes`.
Status FetchInputs(const Rclone& rclone, std::span<const RemoteInput> inputs,
                   std::span<const std::string> remotes);

}  // namespace halfstep::coordinator
