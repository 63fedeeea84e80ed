// `halfstep watch`.

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/rpc/job_watch.h"

namespace halfstep::cli {
namespace {

struct WatchOptions {
  std::string job;  // An id or a name.
};

Status RunWatch(Connection& connection, const GlobalOptions& global, const WatchOptions& options) {
  return FollowJob(connection, options.job, 0, global.json);
}

}  // namespace

void AddWatchCommand(CommandRegistry& registry) {
  const auto [command, options] = registry.AddRemote("watch", "Follow a job to its end", &RunWatch);
  AddJobName(command, options.job);
}

}  // namespace halfstep::cli
