// Shares the workers out among jobs and probes.
#pragma once

#include <optional>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "coordinator/effects.h"

namespace halfstep::coordinator {

// What matters of a worker here.
struct WorkerSlot {
  WorkerId id = 0;
  std::string_view kind;  // Of its device.
  std::string_view node;
};

struct Claim {
  int64_t least = 1;
  int64_t most = 1;
  const std::set<WorkerId>* unfit = nullptr;  // Optional.
  std::optional<std::string_view> kind;       // Which it is bound to, if it has workers.
  std::vector<WorkerSlot> held;               // Those that it can best spare come last.

  // The answer.
  std::vector<WorkerId> gains;
  std::vector<WorkerId> yields;
  int64_t usable = 0;     // Free workers that it could have had.
  bool promised = false;  // It gains none until others have given up the rest.
};

// In order, each claim gets its least if that can be had: from the free workers, or else also from
// those that are `coming` free, and then from what the last claims hold above their own least. One
// that cannot be met holds up no other. The workers that are left go one by one to whichever claim
// has the fewest. A claim takes from the nodes that it is on, and then from the one that fits it
// best.
void Allot(std::span<Claim> claims, const std::vector<WorkerSlot>& free,
           const std::vector<WorkerSlot>& coming);

// So that a job gives up its share of a node before it breaks up a whole one.
void PutLargestNodesFirst(std::vector<WorkerSlot>& seats);

}  // namespace halfstep::coordinator
