// `halfstep run`.

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/local/local_run.h"

namespace halfstep::cli {
namespace {

Status TrainLocally(const GlobalOptions& global, const RunOptions& options) {
  if (!global.coordinator.empty())
    return Invalid("`run` works on this machine, and takes no --coordinator");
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
  command.add_option("--workers", options.workers, "Worker processes")
      ->check(CLI::Range(1, 256))
      ->capture_default_str();
  command
      .add_option("--threads", options.worker.threads,
                  "Threads for each worker; default an equal share of the cores")
      ->check(CLI::Range(1, 1024));
  AddFromStep(command, options.from_step);
  command.add_option("--device", options.worker.device, "auto, cpu, cuda or cuda:N")
      ->capture_default_str();
  AddTrustFlag(command, options.worker);
  registry.AddJsonFlag(command, "Print each event as a line of JSON");
}

}  // namespace halfstep::cli
