#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cli/local/local_cluster.h"
#include "cli/local/script_workers.h"
#include "cli/rpc/connection.h"
#include "common/spec/job_file.h"

namespace halfstep::cli {

// The options of every command that runs a probe.
struct ProbeOptions {
  std::string job;  // A job file, a script or a model.
  std::vector<std::string> script_arguments;
  std::vector<std::string> overrides;
  std::string checkpoint;
  std::string device = "auto";  // For a worker on this machine.
  int threads = 0;              // For a worker on this machine; 0 for all cores.
};

// Runs probes on a cluster's worker, or on a local worker that is started when first needed.
class Prober {
 public:
  // Uses this machine if `cluster` is nullopt.
  Prober(std::optional<Connection> cluster, ProbeOptions options)
      : options_(std::move(options)), connection_(std::move(cluster)) {}

  // Returns the coordinator that probes go to, or null if a local one has yet to be started.
  Connection* connection() { return connection_ ? &*connection_ : nullptr; }

  // Returns the part that is the same for any probe, from the job file that the options name.
  StatusOr<v1::Probe> Prepare();
  // Returns the part that is the same for any probe, from the pretrained model that the options
  // name.
  StatusOr<v1::Probe> PrepareForModel();
  // Runs `probe` to its end, and prints any slow paths that the worker reports.
  StatusOr<v1::ProbeResult> Run(const v1::Probe& probe);

 private:
  // The job's paths start beside `file`.
  StatusOr<v1::Probe> ProbeOf(const Path& file, StatusOr<JobFile> job);
  // Returns the job that a script describes, or nothing for a native worker.
  StatusOr<std::string> StartLocally();

  ProbeOptions options_;
  std::unique_ptr<LocalCluster> local_;
  std::unique_ptr<ScriptWorkers> script_;
  std::optional<Connection> connection_;
};

}  // namespace halfstep::cli
