// Arguments and flags that several commands take.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/commands/registry.h"
#include "cli/local/prober.h"
#include "cli/rpc/job_control.h"

namespace halfstep::cli {

// Adds the argument JOB, a job's id or name, to `command`, and returns the argument.
CLI::Option* AddJobName(CLI::App& command, std::string& job);
// Adds --set to `command`.
void AddOverrides(CLI::App& command, std::vector<std::string>& overrides);
// Adds the argument JOB, a job file, and --set to `command`.
void AddJobFile(CLI::App& command, std::string& path, std::vector<std::string>& overrides);
// Adds the arguments that follow `--` and go to a script, to a `command` that has JOB.
void AddScriptArguments(CLI::App& command, std::vector<std::string>& arguments);
// Adds --from-step to `command`.
void AddFromStep(CLI::App& command, std::optional<int64_t>& step);
// Adds the argument JOB and --no-wait to `command`.
void AddControlFlags(CLI::App& command, ControlOptions& options);
// Adds the flags of ProbeOptions, and the global flags of `registry`, to `command`.
void AddProbeFlags(CommandRegistry& registry, CLI::App& command, ProbeOptions& options);

// Refuses a `device` or `threads` other than the default, for a command that runs on a cluster.
Status CheckNoLocalFlags(const std::string& device, int threads);
// Returns a Prober on the cluster that `global` names, or else on this machine.
StatusOr<Prober> OpenProber(const GlobalOptions& global, const ProbeOptions& options);

// Adds --trust-remote-code.
void AddTrustFlag(CLI::App& command, WorkerOptions& options);

// A job that a command has named, with a Prober for its cluster.
struct ClusterJob {
  v1::Job job;
  Prober prober;
};
// Returns the job whose name or id `options` have, unless that is also a file or a model's folder.
std::optional<ClusterJob> FindClusterJob(const GlobalOptions& global, const ProbeOptions& options);

}  // namespace halfstep::cli
