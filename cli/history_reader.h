#pragma once

#include <functional>

#include "common/files.h"
#include "halfstep/v1/history.pb.h"

namespace halfstep::cli {

// Reads a history.jsonl a line at a time. It passes over blank lines, keys that it does not know,
// and a last line that is still being written. An event that it does not know has no kind. Every
// error is kInvalidArgument.
Status ReadHistoryFile(const Path& path, const std::function<void(const v1::Event&)>& reader);

}  // namespace halfstep::cli
