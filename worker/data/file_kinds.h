// Refuses a file that is something else than it is about to be read as, by the name of what it is.

#pragma once

#include <cstdint>

#include "common/files.h"

namespace halfstep {

enum class ReadAs : uint8_t { kPlainText, kJsonLines, kTokens };

// It goes by the file's name and its first bytes, after gzip. Do not call it for a job whose
// data.format is `text`, which is how a user says that the file is to be read as it is.
Status CheckFileKind(const Path& path, ReadAs reading);

}  // namespace halfstep
