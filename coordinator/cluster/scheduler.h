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
  std::optional<std::string_view> script_folder;  // As in the Worker message.
  std::string_view engine;                        // As in the Worker message.
};

// The workers that one job or probe asks for, and the scheduler's answer.
struct Request {
  int64_t min = 1;
  int64_t max = 1;
  const std::set<WorkerId>* unfit = nullptr;  // Workers that it cannot use, or null.
  const std::set<WorkerId>* slow = nullptr;  // Workers that it takes only for its minimum, or null.
  std::optional<std::string_view> kind;      // The kind of device that its workers have, if any.
  std::optional<std::string_view> script_folder;  // Its workers must have the same, or none too.
  std::string_view engine;                        // Its workers must have the same.
  std::vector<WorkerSlot> held;  // Its workers. Those that it can best spare come last.

  // The answer.
  std::vector<WorkerId> gains;   // Free workers that it gets.
  std::vector<WorkerId> yields;  // Workers that it is to give up.
  int64_t usable = 0;            // Free workers that it could have had.
  bool promised = false;         // It gains none until others have given up the rest.
};

// In order, each request gets its minimum if that can be had: from the free workers, or else also
// from those that are `coming` free, and then from what the last requests hold above their own
// minimum. One that cannot be met holds up no other. The workers that are left go one by one to
// whichever request has the fewest. A request takes from the nodes that it is on, and then from the
// one that fits it best.
void Schedule(std::span<Request> requests, const std::vector<WorkerSlot>& free,
              const std::vector<WorkerSlot>& coming);

// Sorts `slots` so that a job gives up its share of a node before it breaks up a whole one.
void PutLargestNodesFirst(std::vector<WorkerSlot>& slots);

}  // namespace halfstep::coordinator
