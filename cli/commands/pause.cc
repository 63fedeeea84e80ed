// `halfstep pause`.

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/rpc/job_control.h"

namespace halfstep::cli {
namespace {

struct PauseOptions {
  ControlOptions control;
};

Status RunPause(Connection& connection, const GlobalOptions& global, const PauseOptions& options) {
  HS_ASSIGN_OR_RETURN(const ControlResult result,
                      SendAndAwait(connection, options.control,
                                   {[&](const std::string& id) { return connection.Pause(id); },
                                    [](const v1::Job& job) { return job.pending().pause(); },
                                    v1::WARNING_KIND_COMMAND_FAILED}));
  PrintControlResult(result.job, options.control, global.json, StateAndStep(result.job));
  return OkStatus();
}

}  // namespace

void AddPauseCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.AddRemote("pause", "Checkpoint a job and free its workers", &RunPause);
  AddControlFlags(command, options.control);
}

}  // namespace halfstep::cli
