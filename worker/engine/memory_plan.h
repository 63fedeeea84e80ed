// What a job will need of each worker's memory, found by a dry run of its real step.
#pragma once

#include "halfstep/v1/probe.pb.h"
#include "worker/engine/workload.h"

namespace halfstep {

struct Hardware {
  // With what is free on it now.
  static Hardware Of(const Device& device);
  // Less what its driver, libraries and process take.
  static Hardware Gpu(int64_t memory_bytes);
  static Hardware Cpu(int64_t memory_bytes);

  Backend::Appetite appetite;
  int64_t usable_bytes = 0;  // For tensors.
};

// It goes down the steps that a job takes when it runs out of memory, to the first that fits.
// `spec` is resolved, and `workload` is its.
StatusOr<v1::MemoryPlan> PlanMemory(const v1::JobSpec& spec, const Workload& workload, int workers,
                                    const Hardware& hardware);

}  // namespace halfstep
