// Decides which member gets which rank and which shard. It is a pure function.
#pragma once

#include <vector>

#include "coordinator/job/member.h"

namespace halfstep::coordinator {

// Orders `members` by rank for a generation with the stages, dp_size and shards of `layout`, and
// gives each rank its place. Those that are left over come last.
//
// A stage's shards get equal numbers of workers, or as near as can be. A member that has the
// `current` weights keeps its part if that has room for it; any other is left with no weights.
// The workers of a node are adjacent, so that a ring crosses the network once for each node, and
// the copies of a shard go to different nodes where they can.
void PlaceMembers(std::vector<Member>& members, const ParallelRank& layout,
                  const WeightVersion& current);

}  // namespace halfstep::coordinator
