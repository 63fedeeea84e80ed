// `halfstep ls`.

#include "cli/commands/commands.h"
#include "cli/commands/registry.h"
#include "cli/render/display.h"
#include "cli/rpc/file_transfer.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

struct ListFilesOptions {
  std::vector<std::string> paths;  // One, or none for the root.
  bool recursive = false;
};

Status RunListFiles(Connection& connection, const GlobalOptions& global,
                    const ListFilesOptions& options) {
  HS_ASSIGN_OR_RETURN(
      const std::vector<v1::FileInfo> files,
      RemoteVolume(connection)
          .List(options.paths.empty() ? "" : PathOnVolume(options.paths[0]), options.recursive));
  Json list = Json::array();
  std::vector<Row> rows = {{"SIZE", "PATH"}};
  for (const v1::FileInfo& file : files) {
    list.push_back(ToJson(file));
    rows.push_back(file.is_folder()
                       ? Row{"-", file.path() + "/"}
                       : Row{FormatBytes(static_cast<double>(file.size_bytes())), file.path()});
  }
  global.json ? PrintJson(list) : Print(Table(std::move(rows)));
  return OkStatus();
}

}  // namespace

void AddListFilesCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.AddRemote("ls", "List a folder on the volume", &RunListFiles);
  command.add_option("PATH", options.paths, "A folder on the volume; default its root")
      ->expected(0, 1);
  command.add_flag("-r,--recursive", options.recursive, "List the contents of subfolders too");
}

}  // namespace halfstep::cli
