// `halfstep history`.

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/render/display.h"

namespace halfstep::cli {
namespace {

struct HistoryOptions {
  std::string job;  // An id or a name.
};

Status RunHistory(Connection& connection, const GlobalOptions& global,
                  const HistoryOptions& options) {
  HS_ASSIGN_OR_RETURN(const v1::Job job, connection.Get(options.job));
  return connection.ReadHistory(job, [&](const v1::GetHistoryResponse& page) {
    std::string lines;
    for (const v1::Event& event : page.events())
      lines += (global.json ? HistoryLine(event) : HistoryText(event)) + "\n";
    Print(lines);
  });
}

}  // namespace

void AddHistoryCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.AddRemote("history", "Print a job's attempts and other events", &RunHistory);
  AddJobName(command, options.job);
}

}  // namespace halfstep::cli
