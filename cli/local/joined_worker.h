// Lends this machine to one job of a cluster, as a pod of a batch Job or a task of Slurm does.
#pragma once

#include <string>
#include <vector>

#include "cli/local/local_engine.h"
#include "cli/rpc/connection.h"

namespace halfstep::cli {

// How the worker is started.
struct JoinedWorker {
  WorkerOptions options;
  bool allows_downloads = false;
  std::vector<std::string> flags;  // More flags for halfstep-worker, whatever its engine.
};

// Submits `spec`, unless another process has, and keeps a worker running that serves only that job.
// Returns the job's outcome when it ends, or kCancelled when a stop signal has come and the worker
// has handed over its work.
Status JoinJob(Connection& connection, const v1::JobSpec& spec, const JoinedWorker& worker);

}  // namespace halfstep::cli
