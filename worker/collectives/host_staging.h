#pragma once

#include <memory>

#include "kernels/device.h"
#include "worker/collectives/communicator.h"

namespace halfstep {

// Lets a communicator for host memory serve a GPU, by copying each tensor out and back. Every call
// waits for the device. It is for workers that share a card, which NCCL does not allow.
std::unique_ptr<Communicator> StageThroughHost(Device& device, std::unique_ptr<Communicator> host);

}  // namespace halfstep
