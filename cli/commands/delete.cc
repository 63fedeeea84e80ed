// `halfstep delete`.

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/render/display.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

struct DeleteOptions {
  std::string job;  // An id or a name.
};

Status RunDelete(Connection& connection, const GlobalOptions& global,
                 const DeleteOptions& options) {
  HS_ASSIGN_OR_RETURN(const v1::Job job, connection.Delete(options.job));
  global.json
      ? PrintJson(ToJson(job))
      : Print(Printable(fmt::format("deleted {}, and its files in {}", job.id(), job.folder())) +
              "\n");
  return OkStatus();
}

}  // namespace

void AddDeleteCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.AddRemote("delete", "Forget a job that has ended, and remove its files", &RunDelete);
  AddJobName(command, options.job);
}

}  // namespace halfstep::cli
