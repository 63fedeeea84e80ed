// `halfstep checkpoint`.

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/rpc/job_control.h"

namespace halfstep::cli {
namespace {

struct CheckpointOptions {
  ControlOptions control;
};

Status RunCheckpoint(Connection& connection, const GlobalOptions& global,
                     const CheckpointOptions& options) {
  HS_ASSIGN_OR_RETURN(
      const ControlResult result,
      SendAndAwait(connection, options.control,
                   {[&](const std::string& id) { return connection.Checkpoint(id); },
                    [](const v1::Job& job) { return job.pending().checkpoint(); },
                    v1::WARNING_KIND_CHECKPOINT_FAILED}));
  const auto& steps = result.job.checkpoints();
  if (steps.empty() && !options.control.no_wait)
    return Error(StatusCode::kAborted, "{} has no steps to save", result.job.id());
  PrintControlResult(
      result.job, options.control, global.json,
      fmt::format("has a checkpoint at step {}", steps.empty() ? 0 : *steps.rbegin()));
  return OkStatus();
}

}  // namespace

void AddCheckpointCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.AddRemote("checkpoint", "Write a checkpoint now", &RunCheckpoint);
  AddControlFlags(command, options.control);
}

}  // namespace halfstep::cli
