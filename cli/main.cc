#include <CLI/CLI.hpp>
#include <absl/strings/numbers.h>

#include <cstdio>
#include <cstdlib>
#include <span>

#include "cli/commands/commands.h"
#include "cli/commands/registry.h"
#include "common/process/command_line.h"

namespace halfstep::cli {
namespace {

// In the order of --help.
void AddCommands(CommandRegistry& registry) {
  AddRunCommand(registry);
  AddSubmitCommand(registry);
  AddJoinCommand(registry);
  AddManifestCommand(registry);
  AddListCommand(registry);
  AddStatusCommand(registry);
  AddWatchCommand(registry);
  AddHistoryCommand(registry);
  AddLogsCommand(registry);
  AddExplainCommand(registry);
  AddViewCommand(registry);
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

// Refuses the first word that is neither a global flag nor its value, unless that names a command.
Status CheckCommandIsKnown(CLI::App& app, std::span<char*> words) {
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string word = words[i];
    if (word.starts_with('-')) {
      const CLI::Option* flag = app.get_option_no_throw(word);
      i += flag != nullptr && flag->get_items_expected() > 0 ? 1 : 0;
    } else if (app.get_subcommands([&](CLI::App* one) { return one->check_name(word); }).empty()) {
      return Invalid("unknown command \"{}\"; `halfstep --help` lists the commands", word);
    } else {
      break;
    }
  }
  return OkStatus();
}

// A scheduler may need to tell a worker that was stopped from one whose job is done.
int DrainStatus() {
  const char* variable = std::getenv("HALFSTEP_DRAIN_STATUS");
  int status = 0;
  return variable != nullptr && absl::SimpleAtoi(variable, &status) ? status : 0;
}

int Main(int argc, char** argv) {
  CLI::App app(
      "Fault-tolerant mixed-precision training, for job files and PyTorch scripts.\n"
      "To start: halfstep run job.yaml --dir runs/mine",
      "halfstep");
  app.footer(
      "Exit status: 0 done; 1 the job failed or the service was unreachable;\n"
      "2 the command or the job file is wrong; 130 `run` was interrupted.");
  app.require_subcommand(0, 1);
  CommandRegistry registry(app);
  registry.AddGlobalFlags(app);
  AddCommands(registry);
  if (const Status known = CheckCommandIsKnown(app, std::span(argv, argc).subspan(1)); !known.ok())
    return Conclude(app.get_name(), known);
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
  if (absl::IsCancelled(status) && name == "join") return DrainStatus();
  return absl::IsCancelled(status) && name == "run" ? 130 : exit_status;
}

}  // namespace
}  // namespace halfstep::cli

int main(int argc, char** argv) { return halfstep::cli::Main(argc, argv); }
