// The folder of token caches: where it is, and how large it may grow.

#pragma once

#include "common/files.h"
#include "common/sandbox.h"

namespace halfstep {

// A cluster's workers share one on the volume. Elsewhere it is the user's own, for all of their
// jobs, and closed to other accounts.
Path TokenCacheFolder(const Sandbox& sandbox);

// Keeps a cache from being pruned while this descriptor is open, and makes it the latest to be
// used.
void MarkTokenCacheInUse(const File& file);

// Deletes caches that no process is using, the least recently used first, until the folder is
// within $HALFSTEP_CACHE_LIMIT_MIB. It touches no other file.
Status PruneTokenCaches(const Path& folder);

}  // namespace halfstep
