#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cli/local/local_cluster.h"
#include "cli/local/local_engine.h"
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
  WorkerOptions worker;  // For a worker on this machine.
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
  // Returns the part that is the same for any probe, for the trained model of the cluster's `job`.
  StatusOr<v1::Probe> PrepareForJob(const v1::Job& job);
  // Runs `probe` to its end, on the native engine if that can do it, and prints any slow paths that
  // the worker reports.
  StatusOr<v1::ProbeResult> Run(v1::Probe probe);

 private:
  // The job's paths start beside `file`.
  StatusOr<v1::Probe> ProbeOf(const Path& file, StatusOr<JobFile> job);
  StatusOr<v1::ProbeResult> RunOn(const EngineChoice& choice, const v1::Probe& probe);
  // Returns the job that a script describes, or nothing for a worker that is started with `flags`.
  StatusOr<std::string> StartLocally(const std::vector<std::string>& flags = {});

  ProbeOptions options_;
  std::optional<EngineChoice> after_refusal_;  // Set once the native engine has declined the job.
  std::string local_engine_;                   // Of the worker on this machine.
  std::unique_ptr<LocalCluster> local_;
  std::unique_ptr<ScriptWorkers> script_;
  std::optional<Connection> connection_;
};

// Puts the finished model `pretrained` in place of the model that the job `spec` trains.
void UseTrainedModel(const std::string& pretrained, v1::JobSpec& spec);

}  // namespace halfstep::cli
