#pragma once

#include <absl/time/time.h>

#include <string>

#include "common/status.h"
#include "halfstep/v1/job_service.pb.h"

namespace halfstep::cli {

// Shows a job as it runs: events of note as lines, and progress as a bar on a terminal or as a line
// every few seconds in a pipe.
class Follower {
 public:
  // With `json`, the follower instead prints every event as history.jsonl has it.
  explicit Follower(bool json);
  ~Follower() { ClearBar(); }

  // Prints the events of `update`, and then the job's progress.
  void Show(const v1::WatchJobResponse& update);
  // Erases the progress bar. Call this before printing anything else.
  void ClearBar();

 private:
  void ShowProgress(const v1::Job& job);

  const bool json_;
  const bool terminal_;
  bool bar_visible_ = false;
  std::string last_reason_;
  int64_t last_attempt_ = 0;
  absl::Time next_line_ = absl::InfinitePast();
};

// Returns OK if `job`, which has ended, succeeded, and otherwise the error to exit with.
Status Outcome(const v1::Job& job);

}  // namespace halfstep::cli
