#pragma once

#include <memory>

#include "kernels/device.h"
#include "worker/collectives/communicator.h"

namespace halfstep {

// Wraps `host`, a communicator for host memory, to serve the GPU `device` by copying each tensor
// out and back. Every call waits for the device. Workers that share a card need this, since NCCL
// does not allow sharing.
std::unique_ptr<Communicator> StageThroughHost(Device& device, std::unique_ptr<Communicator> host);

}  // namespace halfstep
