// The one place that names the concrete devices and collective libraries.
#pragma once

#include <memory>
#include <string>

#include "kernels/device.h"
#include "worker/collectives/communicator.h"
#include "worker/collectives/rendezvous.h"

namespace halfstep {

struct DeviceRequest {
  std::string name = "auto";  // Or "cpu", "cuda" or "cuda:N".
  int local_rank = 0;         // Without an N, the GPU is this modulo their number.
  int threads = 0;
  int64_t memory_limit_bytes = INT64_MAX;  // For a CPU; 0 is every core that the process may use.
};

struct OpenedDevice {
  std::unique_ptr<Device> device;
  std::string reason;  // For "auto"'s choice.
};

// "auto" takes the CPU only if there is no GPU to be had. A GPU that is broken is an error.
StatusOr<OpenedDevice> OpenDevice(const DeviceRequest& request);

// At least 1, or else an error that says what is missing.
StatusOr<int> CountGpus();
// "2.28.3", or else an error that says what is missing.
StatusOr<std::string> NcclVersion();

// Connects to the other members of a generation, who reach this one at `host`. GPUs use NCCL if
// every member has the same version of it and a card of its own. Otherwise they use Gloo, as CPUs
// do, which counts as a slow path of the device.
StatusOr<std::unique_ptr<Communicator>> Connect(Device& device,
                                                const std::shared_ptr<Rendezvous>& rendezvous,
                                                int rank, int size, const std::string& host);

}  // namespace halfstep
