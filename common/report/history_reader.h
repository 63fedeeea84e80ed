#pragma once

#include <functional>

#include "common/files.h"
#include "halfstep/v1/history.pb.h"

namespace halfstep {

// Receives an event, which is good only during the call.
using EventReader = std::function<void(const v1::Event&)>;

// How much of a history.jsonl has been read.
struct HistoryCursor {
  int64_t bytes = 0;
  int64_t lines = 0;
};

// Calls `reader` with the event of each whole line of `file` after `cursor`, and moves that on.
// Passes over blank lines and unknown keys. An unknown event is given with no kind.
Status ReadHistoryLines(const File& file, HistoryCursor& cursor, const EventReader& reader);

// Reads all of the history.jsonl at `path` in that way, and a last line without a line end too,
// unless it is still being written. Every error is kInvalidArgument.
Status ReadHistoryFile(const Path& path, const EventReader& reader);

}  // namespace halfstep
