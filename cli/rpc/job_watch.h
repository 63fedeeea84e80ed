#pragma once

#include <string>

#include "cli/rpc/connection.h"

namespace halfstep::cli {

// Prints the events of `job` after `after_index` until the job ends, as JSON if `json` is true.
// Returns an error unless the job succeeds.
Status FollowJob(Connection& connection, const std::string& job, int64_t after_index, bool json);

// How AnnounceJob prints a job.
struct Announcement {
  bool json = false;
  bool watch = false;       // Whether to follow the job to its end.
  int64_t after_index = 0;  // The events up to this one are not shown.
};

// Prints the id of `job`, which was just queued, and follows the job if `how` asks for that.
// Returns an error if the workers refuse the job at once.
Status AnnounceJob(Connection& connection, v1::Job job, const Announcement& how);

}  // namespace halfstep::cli
