#include <CLI/CLI.hpp>

#include <cstdio>

#include "cli/commands/commands.h"
#include "cli/commands/registry.h"
#include "common/process/command_line.h"

namespace halfstep::cli {
namespace {

// In the order of --help.
void AddCommands(CommandRegistry& registry) {
  AddRunCommand(registry);
  AddSubmitCommand(registry);
  AddListCommand(registry);
  AddStatusCommand(registry);
  AddWatchCommand(registry);
  AddHistoryCommand(registry);
  AddExplainCommand(registry);
  AddSetCommand(registry);
  AddCheckpointCommand(registry);
  AddExportCommand(registry);
  AddPauseCommand(registry);
  AddResumeCommand(registry);
  AddCancelCommand(registry);
  AddDeleteCommand(registry);
  AddCopyCommand(registry);
  AddListFilesCommand(registry);
  AddRemoveCommand(registry);
  AddWorkersCommand(registry);
  AddPreviewCommand(registry);
  AddPrepareCommand(registry);
  AddEvaluateCommand(registry);
  AddVerifyCommand(registry);
  AddGenerateCommand(registry);
  AddBenchCommand(registry);
  AddDoctorCommand(registry);
}

int Main(int argc, char** argv) {
  CLI::App app("Trains language models in mixed precision.", "halfstep");
  app.footer(
      "Exit status: 0 done; 1 the job failed or the service was unreachable;\n"
      "2 the command or the job file is wrong; 130 `run` was interrupted.");
  app.require_subcommand(0, 1);
  CommandRegistry registry(app);
  registry.AddGlobalFlags(app);
  AddCommands(registry);
  if (const std::optional<int> exit_status = ParseCommandLine(app, argc, argv)) return *exit_status;
  if (app.get_subcommands().empty()) {
    std::fputs(app.help().c_str(), stderr);
    return 2;
  }
  const std::string name = app.get_subcommands().front()->get_name();
  Status status = registry.Run(name);
  // What `run` makes is in its folder.
  if (std::ferror(stdout) != 0 && name != "run")
    status.Update(absl::UnavailableError("cannot write to standard output"));
  const int exit_status = Conclude(app.get_name(), status);
  return absl::IsCancelled(status) && name == "run" ? 130 : exit_status;
}

}  // namespace
}  // namespace halfstep::cli

int main(int argc, char** argv) { return halfstep::cli::Main(argc, argv); }
