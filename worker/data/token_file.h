#pragma once

#include "common/checksum.h"
#include "worker/data/data_options.h"
#include "worker/data/examples.h"
#include "worker/data/progress.h"
#include "worker/data/tally.h"

namespace halfstep {

// Returns whether `format`, a value of data.format, means token files.
inline bool NamesTokenFiles(const std::string& format) {
  return format == "tokens" || format.starts_with("uint");
}

// Opens `file` as bare ids, as nanoGPT writes them, or as llm.c's ids behind their header. Bare ids
// have the width that data.format names, or else the one that their bytes show. Reads the ids once,
// to check them against the vocabulary and to add them to `checksum`.
StatusOr<std::unique_ptr<TokenStream>> OpenTokenFile(const DataOptions& options, File file,
                                                     Checksum& checksum, Tally& tally);

// Returns whether a file that starts with `head` holds ids rather than text. In a job whose tokens
// are bytes, a .bin file may hold either.
bool LooksLikeTokenFile(std::string_view head, int64_t vocabulary);

}  // namespace halfstep
