// `halfstep rm`.

#include "cli/commands/commands.h"
#include "cli/commands/registry.h"
#include "cli/render/display.h"
#include "cli/rpc/file_transfer.h"

namespace halfstep::cli {
namespace {

struct RemoveOptions {
  std::vector<std::string> paths;
  bool recursive = false;
};

Status RunRemove(Connection& connection, const GlobalOptions& global,
                 const RemoveOptions& options) {
  for (const std::string& path : options.paths)
    HS_RETURN_IF_ERROR(RemoteVolume(connection).Remove(PathOnVolume(path), options.recursive));
  if (global.json) PrintJson({{"removed", options.paths}});
  return OkStatus();
}

}  // namespace

void AddRemoveCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.AddRemote("rm", "Remove files from the volume", &RunRemove);
  command.add_option("PATHS", options.paths, "Paths on the volume")->required();
  command.add_flag("-r,--recursive", options.recursive, "Remove folders with their contents");
}

}  // namespace halfstep::cli
