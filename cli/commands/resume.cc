// `halfstep resume`.

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/render/display.h"
#include "cli/rpc/job_watch.h"
#include "common/report/event_text.h"
#include "common/spec/job_file.h"

namespace halfstep::cli {
namespace {

struct ResumeOptions {
  std::string job;  // An id or a name.
  std::vector<std::string> overrides;
  std::optional<int64_t> from_step;
  bool watch = false;
};

Status RunResume(Connection& connection, const GlobalOptions& global,
                 const ResumeOptions& options) {
  v1::ResumeJobRequest request;
  HS_ASSIGN_OR_RETURN(*request.mutable_amendment(), ReadAmendment(options.overrides));
  if (options.from_step) request.set_from_step(*options.from_step);
  HS_ASSIGN_OR_RETURN(const v1::Job before, connection.Get(options.job));
  request.set_job(before.id());
  HS_ASSIGN_OR_RETURN(const v1::ResumeJobResponse response, connection.Resume(request));
  for (const std::string& change : response.changes()) Remark("changed " + change);
  const v1::Job& resumed = response.job();
  if (before.state() == v1::JOB_STATE_SUCCEEDED && response.changes().empty() &&
      !options.from_step && before.progress().step() >= TotalSteps(resumed))
    Remark(resumed.id() + " has no steps left; to train on, resume it with --set steps=N");
  return AnnounceJob(
      connection, resumed,
      {.json = global.json, .watch = options.watch, .after_index = before.history_size()});
}

}  // namespace

void AddResumeCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.AddRemote("resume", "Start a job again that is paused or has ended", &RunResume);
  AddJobName(command, options.job);
  AddOverrides(command, options.overrides);
  AddFromStep(command, options.from_step);
  command.add_flag("--watch", options.watch, "Then follow the job until it ends");
}

}  // namespace halfstep::cli
