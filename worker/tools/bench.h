// `halfstep bench`, on a worker.
#pragma once

#include <functional>

#include "halfstep/worker/v1/messages.pb.h"
#include "kernels/device.h"

namespace halfstep {

// Times steps of the job in `task`, and fills `result`. Ends early once `wanted` returns false.
Status Bench(Device& device, const worker::v1::ProbeTask& task, const std::function<bool()>& wanted,
             v1::ProbeResult& result);

}  // namespace halfstep
