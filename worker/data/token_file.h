#pragma once

#include "common/checksum.h"
#include "worker/data/examples.h"
#include "worker/data/progress.h"

namespace halfstep {

// Opens nanoGPT's bare 16-bit ids, or llm.c's ids of 16 or 32 bits behind their header. It reads
// them once, to check them against `vocabulary` and to add them to `checksum`.
StatusOr<std::unique_ptr<TokenStream>> OpenTokenFile(const File& file, int64_t vocabulary,
                                                     Checksum& checksum, LoadProgress& progress);

// For a .bin in a job whose tokens are bytes, which may be either.
bool LooksLikeTokenFile(std::string_view head, int64_t vocabulary);

}  // namespace halfstep
