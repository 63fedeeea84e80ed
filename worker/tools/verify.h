// `halfstep verify`, on a worker.
#pragma once

#include "halfstep/worker/v1/messages.pb.h"
#include "kernels/device.h"

namespace halfstep {

// Compares each segment's output and each gradient under the job's recipe with those under fp32.
Status Verify(Device& device, const worker::v1::ProbeTask& task, v1::ProbeResult& result);

}  // namespace halfstep
