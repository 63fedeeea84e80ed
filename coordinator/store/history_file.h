#pragma once

#include <string>

#include "coordinator/store/store.h"

namespace halfstep::coordinator {

// A job's history.jsonl: a copy of its events in the store, one line each.
class HistoryFile {
 public:
  // Opens `path`, and adds from `store` the lines that it lacks, up to event `size` of `job_id`. A
  // file with more lines than that is some other job's, and is renamed rather than lost.
  static StatusOr<HistoryFile> Open(const Path& path, Store& store, const std::string& job_id,
                                    int64_t size);

  // Writes `event` as one line of JSON.
  Status Append(const v1::Event& event);

 private:
  explicit HistoryFile(File file) : file_(std::move(file)) {}

  File file_;
};

}  // namespace halfstep::coordinator
