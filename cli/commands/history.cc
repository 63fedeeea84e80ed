// `halfstep history`.

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/render/display.h"

namespace halfstep::cli {
namespace {

struct HistoryOptions {
  std::string job;  // An id or a name.
  int64_t tail = INT64_MAX;
};

Status RunHistory(Connection& connection, const GlobalOptions& global,
                  const HistoryOptions& options) {
  HS_ASSIGN_OR_RETURN(const v1::Job job, connection.Get(options.job));
  return connection.ReadHistory(
      job,
      [&](const v1::GetHistoryResponse& page) {
        std::string lines;
        for (const v1::Event& event : page.events())
          lines += (global.json ? HistoryLine(event) : HistoryText(event)) + "\n";
        Print(lines);
      },
      std::max<int64_t>(0, job.history_size() - options.tail));
}

}  // namespace

void AddHistoryCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.AddRemote("history", "Print a job's attempts and other events", &RunHistory);
  AddJobName(command, options.job);
  command.add_option("--tail", options.tail, "Only the last N events")
      ->type_name("N")
      ->check(CLI::Range(int64_t{0}, INT64_MAX).description(""));
}

}  // namespace halfstep::cli
