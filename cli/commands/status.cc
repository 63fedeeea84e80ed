// `halfstep status`.

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/render/display.h"

namespace halfstep::cli {
namespace {

struct StatusOptions {
  std::string job;  // An id or a name.
};

Status RunStatus(Connection& connection, const GlobalOptions& global,
                 const StatusOptions& options) {
  HS_ASSIGN_OR_RETURN(const v1::Job job, connection.Get(options.job));
  global.json ? PrintJson(ToJson(job)) : Print(JobStatus(job));
  return OkStatus();
}

}  // namespace

void AddStatusCommand(CommandRegistry& registry) {
  const auto [command, options] = registry.AddRemote(
      "status", "Show a job's state, progress and resolved settings", &RunStatus);
  AddJobName(command, options.job);
}

}  // namespace halfstep::cli
