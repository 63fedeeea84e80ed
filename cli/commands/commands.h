// The commands of `halfstep`. Each is defined, with its options, in the file of its name.
#pragma once

namespace halfstep::cli {

class CommandRegistry;

// Adds `halfstep run` to `registry`.
void AddRunCommand(CommandRegistry& registry);
// Adds `halfstep submit` to `registry`.
void AddSubmitCommand(CommandRegistry& registry);
// Adds `halfstep list` to `registry`.
void AddListCommand(CommandRegistry& registry);
// Adds `halfstep status` to `registry`.
void AddStatusCommand(CommandRegistry& registry);
// Adds `halfstep watch` to `registry`.
void AddWatchCommand(CommandRegistry& registry);
// Adds `halfstep history` to `registry`.
void AddHistoryCommand(CommandRegistry& registry);
// Adds `halfstep explain` to `registry`.
void AddExplainCommand(CommandRegistry& registry);
// Adds `halfstep logs` to `registry`.
void AddLogsCommand(CommandRegistry& registry);
// Adds `halfstep view` to `registry`.
void AddViewCommand(CommandRegistry& registry);
// Adds `halfstep join` to `registry`.
void AddJoinCommand(CommandRegistry& registry);
// Adds `halfstep manifest` to `registry`.
void AddManifestCommand(CommandRegistry& registry);
// Adds `halfstep set` to `registry`.
void AddSetCommand(CommandRegistry& registry);
// Adds `halfstep checkpoint` to `registry`.
void AddCheckpointCommand(CommandRegistry& registry);
// Adds `halfstep export` to `registry`.
void AddExportCommand(CommandRegistry& registry);
// Adds `halfstep pause` to `registry`.
void AddPauseCommand(CommandRegistry& registry);
// Adds `halfstep resume` to `registry`.
void AddResumeCommand(CommandRegistry& registry);
// Adds `halfstep cancel` to `registry`.
void AddCancelCommand(CommandRegistry& registry);
// Adds `halfstep delete` to `registry`.
void AddDeleteCommand(CommandRegistry& registry);
// Adds `halfstep cp` to `registry`.
void AddCopyCommand(CommandRegistry& registry);
// Adds `halfstep ls` to `registry`.
void AddListFilesCommand(CommandRegistry& registry);
// Adds `halfstep rm` to `registry`.
void AddRemoveCommand(CommandRegistry& registry);
// Adds `halfstep workers` to `registry`.
void AddWorkersCommand(CommandRegistry& registry);
// Adds `halfstep preview` to `registry`.
void AddPreviewCommand(CommandRegistry& registry);
// Adds `halfstep prepare` to `registry`.
void AddPrepareCommand(CommandRegistry& registry);
// Adds `halfstep evaluate` to `registry`.
void AddEvaluateCommand(CommandRegistry& registry);
// Adds `halfstep verify` to `registry`.
void AddVerifyCommand(CommandRegistry& registry);
// Adds `halfstep generate` to `registry`.
void AddGenerateCommand(CommandRegistry& registry);
// Adds `halfstep bench` to `registry`.
void AddBenchCommand(CommandRegistry& registry);
// Adds `halfstep doctor` to `registry`.
void AddDoctorCommand(CommandRegistry& registry);

}  // namespace halfstep::cli
