// The one place that names the concrete devices and collective libraries.
#pragma once

#include <memory>
#include <string>

#include "kernels/device.h"
#include "worker/collectives/communicator.h"
#include "worker/collectives/rendezvous.h"

namespace halfstep {

// Which device to open, and its limits.
struct DeviceRequest {
  std::string name = "auto";  // Or "cpu", "cuda" or "cuda:N".
  int local_rank = 0;         // Without an N, the GPU is this modulo their number.
  // The threads of a CPU device; 0 is every core that the process may use.
  int threads = 0;
  // The most memory that the device's tensors may take.
  int64_t memory_limit_bytes = INT64_MAX;
};

// The result of OpenDevice.
struct OpenedDevice {
  std::unique_ptr<Device> device;
  std::string reason;  // Why "auto" chose this device.
};

// Opens the device that `request` names. "auto" takes the CPU only if there is no GPU to be had; a
// broken GPU is an error.
StatusOr<OpenedDevice> OpenDevice(const DeviceRequest& request);

// Returns the number of GPUs, at least 1, or else an error that says what is missing.
StatusOr<int> CountGpus();
// Returns NCCL's version, such as "2.28.3", or else an error that says what is missing.
StatusOr<std::string> NcclVersion();

// Connects to the other members of a generation, who reach this one at `host`. GPUs use NCCL if
// every member has the same version of it and a card of its own. Otherwise they use Gloo, as CPUs
// do, which counts as a slow path of the device.
StatusOr<std::unique_ptr<Communicator>> Connect(Device& device,
                                                const std::shared_ptr<Rendezvous>& rendezvous,
                                                int rank, int size, const std::string& host);

}  // namespace halfstep
