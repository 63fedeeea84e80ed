// `halfstep verify`, on a worker.
#pragma once

#include "halfstep/v1/worker_service.pb.h"
#include "kernels/device.h"

namespace halfstep {

// Compares each segment's output and each gradient under the job's recipe with those under fp32.
Status Verify(Device& device, const v1::ProbeTask& task, v1::ProbeResult& result);

}  // namespace halfstep
