// `halfstep join`.

#include <google/protobuf/util/json_util.h>

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/local/joined_worker.h"
#include "cli/local/script_command.h"
#include "cli/render/display.h"
#include "common/process/signals.h"
#include "common/spec/job_file.h"

namespace halfstep::cli {
namespace {

struct JoinOptions {
  std::string job;  // The job file.
  std::vector<std::string> overrides;
  std::string spec;  // In place of a file: a JobSpec as protobuf's JSON.
  JoinedWorker worker;
};

StatusOr<v1::JobSpec> SpecToJoin(const JoinOptions& options) {
  if (!options.spec.empty()) {
    v1::JobSpec spec;
    const auto parsed = google::protobuf::util::JsonStringToMessage(options.spec, &spec);
    if (parsed.ok()) return spec;
    return Invalid("--spec is not a job of this release: {}", parsed.ToString());
  }
  if (options.job.empty()) return Invalid("JOB is required; see --help");
  if (IsScript(options.job))
    return Invalid(
        "a script joins by itself: start `python {}` with HALFSTEP_COORDINATOR and "
        "HALFSTEP_JOB=NAME set",
        options.job);
  HS_ASSIGN_OR_RETURN(const JobFile file, ReadJobFile(options.job, options.overrides));
  for (const std::string& note : file.notes) Remark(note);
  return file.spec;
}

Status RunJoin(const GlobalOptions& global, const JoinOptions& options) {
  HS_ASSIGN_OR_RETURN(const v1::JobSpec spec, SpecToJoin(options));
  CatchStopSignals();
  HS_ASSIGN_OR_RETURN(Connection connection, Connect(global));
  JoinedWorker worker = options.worker;
  worker.flags.insert(worker.flags.begin(), {"--token-file", global.credentials.token_file,
                                             "--ca-file", global.credentials.ca_file});
  if (!global.coordinator.empty()) worker.flags.push_back("--coordinator=" + global.coordinator);
  return JoinJob(connection, spec, worker);
}

}  // namespace

void AddJoinCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.Add("join", "Be a worker for one job of a cluster, until that ends", &RunJoin);
  command.footer(
      "The first to join submits the job. The others must have the same file and --set.");
  registry.AddGlobalFlags(command);
  command.remove_option(command.get_option("--json"));
  AddJobFile(command, options.job, options.overrides);
  command
      .add_option("--spec", options.spec,
                  "In place of JOB: the job as `halfstep manifest` writes it")
      ->type_name("JSON")
      ->excludes(command.get_option("JOB")->required(false), "--set");
  command.add_option("--device", options.worker.options.device, "auto, cpu, cuda or cuda:N")
      ->capture_default_str();
  command.add_option("--threads", options.worker.options.threads, "Default all cores")
      ->check(CLI::Range(1, 1024));
  AddTrustFlag(command, options.worker.options);
  command.add_flag("--allow-downloads", options.worker.allows_downloads,
                   "Let the worker download models and data from the Hugging Face hub");
  command
      .add_option("--worker-flag", options.worker.flags,
                  "Pass this on to halfstep-worker, as in --worker-flag=--name=a; may be repeated")
      ->type_name("FLAG")
      ->allow_extra_args(false);
}

}  // namespace halfstep::cli
