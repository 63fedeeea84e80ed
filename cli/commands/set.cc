// `halfstep set`.

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/render/display.h"
#include "cli/rpc/job_control.h"
#include "common/spec/job_file.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

struct SetOptions {
  ControlOptions control;
  std::vector<std::string> overrides;
};

Status RunSet(Connection& connection, const GlobalOptions& global, const SetOptions& options) {
  HS_ASSIGN_OR_RETURN(const v1::Amendment amendment, ReadAmendment(options.overrides));
  bool changed = false;
  const auto send = [&](const std::string& id) -> StatusOr<v1::Job> {
    HS_ASSIGN_OR_RETURN(const v1::UpdateJobResponse response, connection.Update(id, amendment));
    changed = !response.changes().empty();
    for (const std::string& change : response.changes()) {
      if (!global.json) Print(Printable(change) + "\n");
    }
    return response.job();
  };
  HS_ASSIGN_OR_RETURN(const ControlResult result, SendAndAwait(connection, options.control,
                                                               {send,
                                                                [](const v1::Job& job) {
                                                                  return job.pending().has_spec() ||
                                                                         job.state() ==
                                                                             v1::JOB_STATE_STARTING;
                                                                },
                                                                v1::WARNING_KIND_COMMAND_FAILED}));
  std::string done =
      changed ? "ended before its settings could change" : "has those settings already";
  for (const v1::Event& event : result.events) {
    if (event.command().command() == "set")
      done = fmt::format("has the new settings from step {} on", event.command().step() + 1);
  }
  PrintControlResult(result.job, options.control, global.json,
                     options.control.no_wait && changed ? "has the new settings" : done);
  return OkStatus();
}

}  // namespace

void AddSetCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.AddRemote("set", "Change a job's settings while it runs", &RunSet);
  AddControlFlags(command, options.control);
  command.add_option("SETTINGS,--set", options.overrides, "As in optimizer.lr=1e-3")
      ->type_name("KEY=VALUE")
      ->required();
}

}  // namespace halfstep::cli
