// Refuses a file that is something else than it is about to be read as, by the name of what it is.

#pragma once

#include <cstdint>

#include "common/files.h"

namespace halfstep {

// The format in which a file is about to be read.
enum class ReadAs : uint8_t { kPlainText, kJsonLines, kTokens };

// Refuses the file `path` if its name or its first bytes, after gzip, show a format other than
// `reading`. Do not call this for a job whose data.format is `text`, which is how a user says that
// the file is to be read as it is.
Status CheckFileKind(const Path& path, ReadAs reading);

}  // namespace halfstep
