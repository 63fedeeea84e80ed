#include "cli/commands/flags.h"

#include "cli/local/script_command.h"
#include "cli/rpc/remote_volume.h"
#include "common/storage/model_files.h"

namespace halfstep::cli {

CLI::Option* AddJobName(CLI::App& command, std::string& job) {
  return command
      .add_option("JOB", job, "The job's id or name; write id:ID for an id that is also a name")
      ->required();
}

void AddOverrides(CLI::App& command, std::vector<std::string>& overrides) {
  command
      .add_option("--set", overrides, "Override a key, as in optimizer.lr=1e-3; may be repeated")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
}

void AddJobFile(CLI::App& command, std::string& path, std::vector<std::string>& overrides) {
  command.add_option("JOB", path, "The job file, in YAML or JSON")->required()->type_name("FILE");
  AddOverrides(command, overrides);
}

void AddScriptArguments(CLI::App& command, std::vector<std::string>& arguments) {
  command.add_option("ARGS", arguments, "After --: the arguments of a script")->type_name("");
}

void AddFromStep(CLI::App& command, std::optional<int64_t>& step) {
  command
      .add_option("--from-step", step,
                  "Go back to this checkpoint, or to 0 for the start, and set the later ones aside")
      ->type_name("N")
      ->check(CLI::Range(int64_t{0}, int64_t{1'000'000'000'000}).description(""));
}

void AddControlFlags(CLI::App& command, ControlOptions& options) {
  AddJobName(command, options.job);
  command.add_flag("--no-wait", options.no_wait, "Return as soon as the job has accepted it");
}

void AddTrustFlag(CLI::App& command, WorkerOptions& options) {
  command.add_flag("--trust-remote-code", options.trusts_remote_code,
                   "On this machine: run the Python code that the model comes with");
}

void AddProbeFlags(CommandRegistry& registry, CLI::App& command, ProbeOptions& options) {
  command.footer("It runs on a cluster if one is named, and otherwise on this machine.");
  AddJobFile(command, options.job, options.overrides);
  command.get_option("JOB")->description(
      "A job file; a Python script; or a model alone, as a config.json or its folder");
  command
      .add_option("--checkpoint", options.checkpoint,
                  "Take the weights from here, not the initial ones")
      ->type_name("DIR");
  AddTrustFlag(command, options.worker);
  command
      .add_option("--device", options.worker.device, "On this machine: auto, cpu, cuda or cuda:N")
      ->capture_default_str();
  command
      .add_option("--threads", options.worker.threads,
                  "CPU threads, when run on this machine; default all cores")
      ->check(CLI::Range(1, 1024));
  registry.AddGlobalFlags(command);
  command.get_option("--coordinator")->description("Default $HALFSTEP_COORDINATOR");
}

Status CheckNoLocalFlags(const std::string& device, int threads) {
  if (device == "auto" && threads == 0) return OkStatus();
  return Invalid(
      "--device and --threads are for this machine, but a cluster is named; leave them out, or "
      "unset --coordinator and HALFSTEP_COORDINATOR");
}

StatusOr<Prober> OpenProber(const GlobalOptions& global, const ProbeOptions& options) {
  HS_RETURN_IF_ERROR(CheckScript(options.job, options.script_arguments));
  if (IsScript(options.job) && !global.coordinator.empty())
    return Invalid("a script is tried out on this machine, so leave out --coordinator");
  if (!NamesCluster(global) || IsScript(options.job)) return Prober(std::nullopt, options);
  HS_RETURN_IF_ERROR(CheckNoLocalFlags(options.worker.device, options.worker.threads));
  if (options.worker.trusts_remote_code)
    return Invalid(
        "--trust-remote-code is for this machine; on a cluster it is a flag of the workers");
  HS_ASSIGN_OR_RETURN(Connection connection, Connect(global));
  return Prober(std::move(connection), options);
}

std::optional<ClusterJob> FindClusterJob(const GlobalOptions& global, const ProbeOptions& options) {
  std::error_code error;
  const bool has_local_flags =
      options.worker.trusts_remote_code ||
      !CheckNoLocalFlags(options.worker.device, options.worker.threads).ok();
  if (std::filesystem::exists(options.job, error) || has_local_flags) return std::nullopt;
  // The default cluster is not waited for, since the name is more likely a model's.
  StatusOr<Connection> connection =
      NamesCluster(global)
          ? Connect(global)
          : Connection::Open(*Address::Parse(kDefaultCoordinator), global.credentials);
  if (!connection.ok()) return std::nullopt;
  const StatusOr<v1::Job> job = connection->Get(options.job);
  const Path config = Path(options.job) / kConfigFile;
  if (!job.ok() || RemoteVolume(*connection).Stat(config).value_or(std::nullopt))
    return std::nullopt;
  return ClusterJob{*job, Prober(*std::move(connection), options)};
}

}  // namespace halfstep::cli
