// What a worker does apart from jobs: `halfstep verify`, `bench`, `generate` and the memory plan.
#pragma once

#include <functional>

#include "halfstep/worker/v1/messages.pb.h"
#include "kernels/device.h"

namespace halfstep {

// Runs `task` on `device`, which must hold nothing else, and fills `result`. A long probe ends
// early once `wanted` returns false.
Status RunProbe(Device& device, const worker::v1::ProbeTask& task,
                const std::function<bool()>& wanted, v1::ProbeResult& result);

}  // namespace halfstep
