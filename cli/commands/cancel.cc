// `halfstep cancel`.

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/render/display.h"
#include "cli/rpc/job_control.h"

namespace halfstep::cli {
namespace {

struct CancelOptions {
  ControlOptions control;
  bool skip_checkpoint = false;
};

Status RunCancel(Connection& connection, const GlobalOptions& global,
                 const CancelOptions& options) {
  const auto send = [&](const std::string& /*id*/) {
    // As it was typed, for the coordinator to refuse if it could mean two jobs.
    StatusOr<v1::Job> job = connection.Cancel(options.control.job, options.skip_checkpoint);
    if (job.ok() && job->cancelling() && !options.skip_checkpoint && !options.control.no_wait)
      Remark("waiting for its checkpoint; `halfstep cancel --now` would not");
    return job;
  };
  HS_ASSIGN_OR_RETURN(const ControlResult result,
                      SendAndAwait(connection, options.control, {send, &v1::Job::cancelling}));
  const v1::Job& job = result.job;
  const int64_t saved = job.checkpoints().empty() ? 0 : *job.checkpoints().rbegin();
  for (const v1::Event& event : result.events) {
    if (event.warning().kind() == v1::WARNING_KIND_CHECKPOINT_FAILED &&
        saved < job.progress().step())
      return Error(StatusCode::kAborted, "{} {}, but {}; it would resume from step {}", job.id(),
                   StateAndStep(job), event.warning().message(), saved);
  }
  PrintControlResult(result.job, options.control, global.json, StateAndStep(result.job));
  return OkStatus();
}

}  // namespace

void AddCancelCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.AddRemote("cancel", "Checkpoint a job and end it", &RunCancel);
  AddControlFlags(command, options.control);
  command.add_flag("--now", options.skip_checkpoint, "Do not wait for a checkpoint");
}

}  // namespace halfstep::cli
