#pragma once

#include <atomic>
#include <string>

#include "common/executor.h"
#include "common/files.h"

namespace halfstep::coordinator {

// What the coordinator and the workers have logged about each job, in a file for each. The latest
// 1 to 2 MiB are kept. Any thread may call, and none waits for the disk but to read.
class JobLogs {
 public:
  explicit JobLogs(Path folder) : folder_(std::move(folder)) {}

  // Adds `line`, which has no newline, to the log of `job_id`. It is dropped if the disk refuses
  // it, or has fallen far behind.
  void Append(const std::string& job_id, std::string line);
  // Returns the log of `job_id`, oldest line first.
  std::string Read(const std::string& job_id);
  // Deletes the log of `job_id`.
  void Remove(const std::string& job_id);

 private:
  Path FileOf(const std::string& job_id, bool older) const {
    return folder_ / (job_id + (older ? ".log.1" : ".log"));
  }
  Status Write(const std::string& job_id, const std::string& line) const;

  const Path folder_;
  std::atomic<int> queued_ = 0;
  Executor disk_;
};

}  // namespace halfstep::coordinator
