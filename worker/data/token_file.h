#pragma once

#include "common/checksum.h"
#include "worker/data/data_options.h"
#include "worker/data/examples.h"
#include "worker/data/progress.h"
#include "worker/data/tally.h"

namespace halfstep {

// Whether a data.format is one of token files.
inline bool NamesTokenFiles(const std::string& format) {
  return format == "tokens" || format.starts_with("uint");
}

// Opens bare ids, as nanoGPT writes them, or llm.c's ids behind their header. Bare ones have the
// width that data.format names, or else the one that their bytes show. It reads them once, to check
// them against the vocabulary and to add them to `checksum`.
StatusOr<std::unique_ptr<TokenStream>> OpenTokenFile(const DataOptions& options, File file,
                                                     Checksum& checksum, Tally& tally);

// For a .bin in a job whose tokens are bytes, which may be either.
bool LooksLikeTokenFile(std::string_view head, int64_t vocabulary);

}  // namespace halfstep
