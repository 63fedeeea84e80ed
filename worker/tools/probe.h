// What a worker does apart from jobs: `halfstep verify`, `bench`, `generate` and the memory plan.
#pragma once

#include <functional>

#include "halfstep/worker/v1/messages.pb.h"
#include "kernels/device.h"

namespace halfstep {

// For a device that holds nothing else. A long probe ends early once `wanted` returns false.
Status RunProbe(Device& device, const worker::v1::ProbeTask& task,
                const std::function<bool()>& wanted, v1::ProbeResult& result);

}  // namespace halfstep
