// What a job will need of each worker's memory, found by a dry run of its real step.
#pragma once

#include "halfstep/v1/probe.pb.h"
#include "worker/engine/workload.h"

namespace halfstep {

// The device that a memory plan assumes for each worker.
struct Hardware {
  // Describes `device`, within its memory limit. A CPU counts only the memory that is available
  // now. `node_workers` is as in FormTask.
  static Hardware Of(const Device& device, int node_workers = 1);
  // Describes a GPU of `memory_bytes`, less a reserve for its driver and libraries.
  static Hardware Gpu(int64_t memory_bytes);
  // Describes a CPU worker with `memory_bytes`, less a reserve for the process.
  static Hardware Cpu(int64_t memory_bytes);

  Backend::Appetite appetite;
  int64_t usable_bytes = 0;  // For tensors.
  // What a worker may take for second copies of shards. It is less if workers share one memory.
  int64_t room_bytes = usable_bytes;
};

// Plans `spec` on `workers` devices like `hardware`. As a job does when it runs out of memory, the
// plan halves the micro-batch and then recomputes, until it fits or nothing is left to try. `spec`
// is resolved, and `workload` was opened from it. Unless `shards` says how many there are, it has
// as many as the job would.
StatusOr<v1::MemoryPlan> PlanMemory(const v1::JobSpec& spec, const Workload& workload, int workers,
                                    const Hardware& hardware,
                                    std::optional<int> shards = std::nullopt);

// Returns how much memory packed copies of frozen weights may take beside `plan`, which leaves them
// out: an eighth of what a worker has to spare.
int64_t RoomForPackedWeights(const v1::MemoryPlan& plan, const Hardware& hardware);

}  // namespace halfstep
