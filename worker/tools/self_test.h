// Short runs that show whether devices compute and communicate correctly. Each returns a line about
// what it saw, or what went wrong.
#pragma once

#include <span>
#include <string>

#include "kernels/device.h"
#include "worker/collectives/rendezvous.h"

namespace halfstep {

// Trains a small GPT-2 with dropout for two steps under each recipe, which takes every kernel, and
// compares each parameter's gradient with that of a CPU.
StatusOr<std::string> CompareWithCpu(Device& device);

// Takes part as `rank` in summing `bytes` over `size` ranks, connected as a job's would be. Checks
// the sum, and returns the seconds that the quickest of a few runs took.
StatusOr<double> TimeAllReduce(Device& device, const std::shared_ptr<Rendezvous>& rendezvous,
                               int rank, int size, const std::string& host, int64_t bytes);

// Sums a megabyte over one rank on each device, connected as a job's would be.
StatusOr<std::string> TryAllReduce(std::span<Device* const> devices);

}  // namespace halfstep
