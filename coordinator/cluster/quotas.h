// Keeps each owner's jobs within the owner's limit on workers. It is a pure function.
#pragma once

#include <span>

#include "coordinator/cluster/scheduler.h"

namespace halfstep::coordinator {

// Lowers what `requests`, which are all of one owner's in order, ask for, until they fit in
// `quota`. Higher priorities get their minimum first, and then jobs that are running. What a
// request holds beyond its share moves to its `yields`. No request grows until the workers that are
// leaving the owner's jobs have made room.
void ApplyQuota(std::span<Request* const> requests, int64_t quota);

}  // namespace halfstep::coordinator
