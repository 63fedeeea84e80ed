// `halfstep workers`.

#include "cli/commands/commands.h"
#include "cli/commands/registry.h"
#include "cli/render/display.h"

namespace halfstep::cli {
namespace {

struct WorkersOptions {
  std::string cordon;
  std::string uncordon;
};

Status RunWorkers(Connection& connection, const GlobalOptions& global,
                  const WorkersOptions& options) {
  if (!options.cordon.empty()) HS_RETURN_IF_ERROR(connection.Cordon(options.cordon, false));
  if (!options.uncordon.empty()) HS_RETURN_IF_ERROR(connection.Cordon(options.uncordon, true));
  HS_ASSIGN_OR_RETURN(const v1::ListWorkersResponse workers, connection.ListWorkers());
  global.json ? PrintJson(ToJson(workers).value("workers", Json::array()))
              : Print(WorkerTable(workers));
  return OkStatus();
}

}  // namespace

void AddWorkersCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.AddRemote("workers", "List the connected workers", &RunWorkers);
  command.add_option("--cordon", options.cordon, "Keep this worker, and its GPU, from all work")
      ->type_name("NAME");
  command.add_option("--uncordon", options.uncordon, "Let a cordoned worker take jobs again")
      ->type_name("NAME")
      ->excludes("--cordon");
}

}  // namespace halfstep::cli
