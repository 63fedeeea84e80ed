// Decides how the workers are shared out among jobs and probes. It is a pure function.
#pragma once

#include <optional>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "coordinator/effects.h"

namespace halfstep::coordinator {

// What the scheduler needs to know of a worker.
struct WorkerSlot {
  WorkerId id = 0;
  std::string_view kind;  // Of its device.
  std::string_view node;
  std::optional<std::string_view> job_folder;  // As in the Worker message.
  std::string_view engine;                     // As in the Worker message.
};

// The workers that one job or probe asks for, and the scheduler's answer.
struct Request {
  std::string_view job_id;  // Empty for a probe, which may borrow from any job and evicts none.
  int32_t priority = 0;
  int64_t min = 1;
  int64_t max = 1;
  const std::set<WorkerId>* unfit = nullptr;  // Workers that it cannot use, or null.
  const std::set<WorkerId>* slow = nullptr;  // Workers that it takes only for its minimum, or null.
  std::optional<std::string_view> kind;      // The kind of device that its workers have, if any.
  std::optional<std::string_view> job_folder;  // Its workers must have the same, or none too.
  std::string_view engine;                     // Its workers must have the same.
  std::vector<WorkerSlot> held;  // Its workers. Those that it can best spare come last.
  int64_t leaving = 0;           // Workers that it has beside those, which are on their way out.

  // The answer.
  std::vector<WorkerId> gains;    // Free workers that it gets.
  std::vector<WorkerId> yields;   // Workers that it is to give up.
  int64_t usable = 0;             // Free workers that it could have had.
  bool promised = false;          // It gains none until others have given up the rest.
  std::string_view preempted_by;  // The job of a higher priority that it yields to, if any.
  bool is_over_quota = false;     // Its owner has no room for its minimum.
};

// `requests` come in order: probes, and then jobs by falling priority and by age.
//
// 1. Each request gets its minimum if that can be had: from the free workers; or else also from
//    those that are `coming` free; then from what the last requests of no higher priority hold
//    above their own minimum; and then by evicting whole jobs of a lower priority. One that cannot
//    be met holds up no other.
// 2. The free workers that are left go one by one to the highest priority, and within that to
//    whichever request has the fewest.
// 3. A job that could use still more takes what lower priorities hold above their minimum.
//
// A request takes from the nodes that it is on, and then from the one that fits it best.
void Schedule(std::span<Request> requests, const std::vector<WorkerSlot>& free,
              const std::vector<WorkerSlot>& coming);

// Sorts `slots` so that a job gives up its share of a node before it breaks up a whole one.
void PutLargestNodesFirst(std::vector<WorkerSlot>& slots);

}  // namespace halfstep::coordinator
