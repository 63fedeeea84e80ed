#pragma once

#include <string>

#include "coordinator/store/store.h"

namespace halfstep::coordinator {

// A job's history.jsonl: a copy of its events in the store, one line each.
class HistoryFile {
 public:
  // Opens the file and adds the lines that it lacks, up to event `size`. A file with more lines
  // than that is some other job's, and is renamed rather than lost.
  static StatusOr<HistoryFile> Open(const Path& path, Store& store, const std::string& job_id,
                                    int64_t size);

  Status Append(const v1::Event& event);

 private:
  explicit HistoryFile(File file) : file_(std::move(file)) {}

  File file_;
};

}  // namespace halfstep::coordinator
