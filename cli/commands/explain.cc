// `halfstep explain`.

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/render/display.h"
#include "common/report/history_reader.h"
#include "common/report/run_report.h"
#include "common/storage/folder.h"

namespace halfstep::cli {
namespace {

struct ExplainOptions {
  std::string job;  // An id or a name; or a run folder, or its history.jsonl.
};

// A job's name may look like a path, but then a cluster is named.
bool NamesFolder(const GlobalOptions& global, const Path& path) {
  std::error_code error;
  if (!global.coordinator.empty()) return false;
  if (!NamesCluster(global)) return path.has_parent_path() || std::filesystem::exists(path, error);
  return std::filesystem::exists(JobFolder{path}.history(), error) ||
         std::filesystem::is_regular_file(path, error);
}

StatusOr<RunReport> ReportOnFolder(const Path& path) {
  std::error_code error;
  const Path history =
      std::filesystem::is_directory(path, error) ? JobFolder{path}.history() : path;
  RunReport report(RunReport::kRunAgain);
  HS_RETURN_IF_ERROR(ReadHistoryFile(history, [&](const v1::Event& event) { report.Add(event); }));
  return report;
}

StatusOr<RunReport> ReportOnJob(const GlobalOptions& global, const std::string& name) {
  HS_ASSIGN_OR_RETURN(Connection connection, Connect(global));
  HS_ASSIGN_OR_RETURN(const v1::Job job, connection.Get(name));
  RunReport report("halfstep resume " + job.id());
  HS_RETURN_IF_ERROR(connection.ReadHistory(job, [&](const v1::GetHistoryResponse& page) {
    for (const v1::Event& event : page.events()) report.Add(event);
  }));
  report.SetGoodput(job.progress().goodput());
  return report;
}

Status RunExplain(const GlobalOptions& global, const ExplainOptions& options) {
  HS_ASSIGN_OR_RETURN(const RunReport report, NamesFolder(global, options.job)
                                                  ? ReportOnFolder(options.job)
                                                  : ReportOnJob(global, options.job));
  global.json ? PrintJson(report.AsJson()) : Print(report.AsText());
  return OkStatus();
}

}  // namespace

void AddExplainCommand(CommandRegistry& registry) {
  const auto [command, options] = registry.Add(
      "explain", "Explain a job's overflows, spikes and other faults, and say what to change",
      &RunExplain);
  registry.AddGlobalFlags(command);
  AddJobName(command, options.job)->description("A job's id or name, or a run folder");
}

}  // namespace halfstep::cli
