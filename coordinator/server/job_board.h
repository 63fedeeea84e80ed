#pragma once

#include <absl/functional/function_ref.h>

#include <condition_variable>
#include <mutex>

#include "coordinator/cluster/cluster.h"
#include "coordinator/web/site.h"

namespace halfstep::coordinator {

// Passes copies of the jobs and the workers from the core to the page. Readers never take the
// core's lock: they ask for a copy, and the next tick makes one for all of them. Any thread may
// call.
class JobBoard {
 public:
  // Returns an overview that is at most a second old, or after a short wait the latest there is.
  std::shared_ptr<const Overview> Read();
  // Has the next reader wait for a new overview, as after a command.
  void Invalidate();
  // Makes a new overview of `cluster`, if a reader has asked for one. `complete` adds to a job what
  // the core does not know.
  void Publish(const Cluster& cluster, absl::FunctionRef<void(v1::Job&)> complete);

 private:
  std::mutex mutex_;
  std::condition_variable published_;
  std::shared_ptr<const Overview> overview_ = std::make_shared<Overview>();
  absl::Time time_ = absl::InfinitePast();
  bool is_wanted_ = false;
};

}  // namespace halfstep::coordinator
