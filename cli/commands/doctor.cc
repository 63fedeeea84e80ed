// `halfstep doctor`.

#include <unistd.h>

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/render/display.h"
#include "common/process/process.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

struct DoctorOptions {
  std::string device = "auto";  // On this machine.
  int workers = 0;              // On a cluster; 0 for the free ones.
};

// Becomes `halfstep-worker --doctor`, and so returns only an error.
Status ExamineThisMachine(const GlobalOptions& global, const DoctorOptions& options) {
  HS_ASSIGN_OR_RETURN(const Path worker, SiblingProgram("halfstep-worker"));
  execl(worker.c_str(), worker.c_str(), "--doctor", "--device", options.device.c_str(),
        global.json ? "--json" : nullptr, nullptr);
  return ErrnoError(fmt::format("cannot run {}", worker.string()));
}

Status ExamineCluster(Connection& connection, const GlobalOptions& global,
                      const DoctorOptions& options) {
  v1::Probe probe;
  probe.mutable_doctor()->set_workers(options.workers);
  HS_ASSIGN_OR_RETURN(const v1::ProbeResult result, connection.RunProbe(probe));
  std::vector<Row> rows = {{"WORKER", "RESULT", "CHECK", "DETAIL"}};
  int64_t failures = 0;
  for (const v1::CheckResult& found : result.checkup().findings()) {
    rows.push_back({found.worker(), found.result(), found.check(), found.detail()});
    failures += found.result() == "fail" ? 1 : 0;
    if (global.json) PrintJson(ToJson(found));
  }
  if (!global.json) Print(Table(std::move(rows)));
  return failures == 0
             ? OkStatus()
             : Error(StatusCode::kFailedPrecondition, "{} failed", Count(failures, "check"));
}

Status RunDoctor(const GlobalOptions& global, const DoctorOptions& options) {
  if (options.workers > 0 && !NamesCluster(global))
    return Invalid(
        "--workers is for a cluster, but none is named; add --coordinator, or leave --workers out");
  if (!NamesCluster(global) || (options.device != "auto" && global.coordinator.empty()))
    return ExamineThisMachine(global, options);
  HS_RETURN_IF_ERROR(CheckNoLocalFlags(options.device, /*threads=*/0));
  HS_ASSIGN_OR_RETURN(Connection connection, Connect(global));
  return ExamineCluster(connection, global, options);
}

}  // namespace

void AddDoctorCommand(CommandRegistry& registry) {
  const auto [command, options] = registry.Add(
      "doctor", "Check GPUs, limits and the network, on a cluster if one is named", &RunDoctor);
  command.add_option("--device", options.device, "On this machine: auto, cpu, cuda or cuda:N")
      ->capture_default_str();
  command
      .add_option("--workers", options.workers,
                  "How many of a cluster's workers to check; default the free ones")
      ->check(CLI::Range(1, 4096));
  registry.AddGlobalFlags(command);
}

}  // namespace halfstep::cli
