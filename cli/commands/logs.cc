// `halfstep logs`.

#include <absl/strings/str_split.h>

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/render/display.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

struct LogsOptions {
  std::string job;  // An id or a name.
};

Status RunLogs(Connection& connection, const GlobalOptions& global, const LogsOptions& options) {
  HS_ASSIGN_OR_RETURN(const std::string text, connection.Logs(options.job));
  const std::vector<std::string> lines = absl::StrSplit(text, '\n', absl::SkipEmpty());
  if (global.json) {
    PrintJson(lines);
  } else {
    for (const std::string& line : lines) Print(Printable(line) + "\n");
  }
  return OkStatus();
}

}  // namespace

void AddLogsCommand(CommandRegistry& registry) {
  const auto [command, options] = registry.AddRemote(
      "logs", "Print what the coordinator and the workers have logged about a job", &RunLogs);
  AddJobName(command, options.job);
}

}  // namespace halfstep::cli
