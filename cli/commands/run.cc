// `halfstep run`.

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/local/local_run.h"

namespace halfstep::cli {
namespace {

Status TrainLocally(const GlobalOptions& global, const RunOptions& options) {
  if (!global.coordinator.empty())
    return Invalid(
        "`run` works on this machine, and takes no --coordinator; use `halfstep submit` for a "
        "cluster");
  return RunLocally(options, global.json);
}

}  // namespace

void AddRunCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.Add("run", "Train on this machine; run it again to resume", &TrainLocally);
  AddJobFile(command, options.job, options.overrides);
  command.get_option("JOB")->description("The job file, in YAML or JSON; or a Python script");
  AddScriptArguments(command, options.script_arguments);
  command.add_option("--mailbox", options.mailbox)->group("");
  command.add_option("--dir", options.folder, "The folder for the history, checkpoints and model")
      ->required()
      ->type_name("DIR");
  command
      .add_option("--workers", options.workers, "How many worker processes to start, one to a GPU")
      ->check(CLI::Range(1, 256))
      ->capture_default_str();
  command
      .add_option("--threads", options.worker.threads,
                  "Threads for each worker; default an equal share of the cores")
      ->check(CLI::Range(1, 1024));
  AddFromStep(command, options.from_step);
  command.add_option("--device", options.worker.device, "auto, cpu, cuda or cuda:N")
      ->capture_default_str();
  CLI::Option* archive =
      command
          .add_option("--archive", options.archive,
                      "Keep a copy of each checkpoint and the model in this folder or rclone "
                      "remote, and resume from there if DIR has none")
          ->type_name("REMOTE")
          ->check([](const std::string& place) { return place.empty() ? "it is empty" : ""; });
  command
      .add_option("--archive-timeout", options.archive_seconds,
                  "How long to wait for the last copy")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.0, 86400.0))
      ->capture_default_str()
      ->needs(archive);
  command
      .add_option("--data-remote", options.data_remotes,
                  "The job may read under this rclone path, as in s3:corpora; may be repeated")
      ->type_name("REMOTE")
      ->allow_extra_args(false);
  AddTrustFlag(command, options.worker);
  registry.AddJsonFlag(command, "Print each event as a line of JSON");
}

}  // namespace halfstep::cli
