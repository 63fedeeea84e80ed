#pragma once

#include <string>
#include <vector>

#include "common/status.h"

namespace halfstep {

// Runs this program once with each list of arguments, and starts again any that ends. Stop signals
// are passed on, and it returns when all have gone. It gives up if one finds its arguments wrong.
//
// NCCL uses NVLink only between GPUs that one container sees, so a pod's workers share one.
Status Supervise(const std::vector<std::vector<std::string>>& workers);

}  // namespace halfstep
