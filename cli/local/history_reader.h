#pragma once

#include <functional>

#include "common/files.h"
#include "halfstep/v1/history.pb.h"

namespace halfstep::cli {

// Calls `reader` with each event in the history.jsonl at `path`. Passes over blank lines, unknown
// keys, and a last line that is still being written. An unknown event is given with no kind. Every
// error is kInvalidArgument.
Status ReadHistoryFile(const Path& path, const std::function<void(const v1::Event&)>& reader);

}  // namespace halfstep::cli
