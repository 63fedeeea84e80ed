#pragma once

#include <memory>

#include "kernels/backend.h"

namespace halfstep::cpu {

// Returns the CPU back end, whose calls are synchronous and whose memory is the host's. `threads`
// of 0 means every core that the process may use.
std::unique_ptr<Backend> MakeBackend(int threads);

}  // namespace halfstep::cpu
