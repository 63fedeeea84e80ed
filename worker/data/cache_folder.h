// The folder of token caches: where it is, and how large it may grow.

#pragma once

#include "common/files.h"
#include "common/sandbox.h"

namespace halfstep {

// Returns the folder of token caches. Workers that `sandbox` confines share one on the volume.
// Otherwise the folder is the user's own, for all of their jobs, and closed to other accounts.
Path TokenCacheFolder(const Sandbox& sandbox);

// Keeps the cache `file` from being pruned while `file` is open, and marks it as the most recently
// used.
void MarkTokenCacheInUse(const File& file);

// Deletes caches that no process is using, the least recently used first, until `folder` is within
// $HALFSTEP_CACHE_LIMIT_MIB. Touches no other file.
Status PruneTokenCaches(const Path& folder);

}  // namespace halfstep
