#include "cli/commands.h"

#include <absl/time/clock.h>
#include <unistd.h>

#include "cli/display.h"
#include "cli/follower.h"
#include "cli/history_reader.h"
#include "cli/run_report.h"
#include "common/process/process.h"
#include "common/spec/job_file.h"
#include "common/spec/json.h"
#include "common/spec/words.h"
#include "common/storage/folder.h"

namespace halfstep::cli {
namespace {

// Only workers can check a model and its data, and they do so first. So a job that starts at once
// is given a moment to be refused, while its author is still looking.
StatusOr<v1::Job> AwaitChecks(Connection& connection, v1::Job job) {
  const absl::Time deadline = absl::Now() + absl::Seconds(3);
  while (job.state() == v1::JOB_STATE_STARTING && absl::Now() < deadline) {
    absl::SleepFor(absl::Milliseconds(20));
    HS_ASSIGN_OR_RETURN(job, connection.Get(job.id()));
  }
  return job;
}

Status Follow(Connection& connection, const std::string& job, int64_t after_index, bool json) {
  v1::Job last;
  Follower follower(json);
  HS_RETURN_IF_ERROR(connection.Watch(job, after_index, [&](const v1::WatchJobResponse& update) {
    follower.Show(update);
    last = update.job();
    return true;
  }));
  follower.ClearBar();
  HS_RETURN_IF_ERROR(Outcome(last));
  if (!json)
    Print(Printable(fmt::format("{0} succeeded; its model is in {1}/model on the volume, and "
                                "`halfstep export {0} --to DIR` downloads it",
                                last.id(), last.folder())) +
          "\n");
  return OkStatus();
}

}  // namespace

Status Submit(Connection& connection, const Arguments& arguments) {
  HS_ASSIGN_OR_RETURN(const JobFile file, ReadJobFile(arguments.job, arguments.overrides));
  for (const std::string& note : file.notes) Remark(note);
  HS_RETURN_IF_ERROR(CheckDataIsOnVolume(connection, arguments.job, file.spec));
  v1::SubmitJobRequest request;
  *request.mutable_spec() = file.spec;
  request.set_idempotency_key(arguments.idempotency_key);
  HS_ASSIGN_OR_RETURN(v1::Job job, connection.Submit(request));
  return Announce(connection, std::move(job), 0, arguments);
}

Status Announce(Connection& connection, v1::Job job, int64_t after_index,
                const Arguments& arguments) {
  HS_ASSIGN_OR_RETURN(job, AwaitChecks(connection, job));
  Print((arguments.json ? Dump(ToJson(job)) : Printable(job.id())) + "\n");
  if (arguments.watch) return Follow(connection, job.id(), after_index, arguments.json);
  if (job.state() == v1::JOB_STATE_QUEUED) Remark(job.reason());
  return job.state() == v1::JOB_STATE_FAILED ? Outcome(job) : OkStatus();
}

Status List(Connection& connection, const Arguments& arguments) {
  HS_ASSIGN_OR_RETURN(const v1::ListJobsResponse jobs, connection.ListJobs());
  arguments.json ? PrintJson(ToJson(jobs).value("jobs", Json::array())) : Print(JobTable(jobs));
  return OkStatus();
}

Status ShowStatus(Connection& connection, const Arguments& arguments) {
  HS_ASSIGN_OR_RETURN(const v1::Job job, connection.Get(arguments.job));
  arguments.json ? PrintJson(ToJson(job)) : Print(JobStatus(job));
  return OkStatus();
}

Status Watch(Connection& connection, const Arguments& arguments) {
  return Follow(connection, arguments.job, 0, arguments.json);
}

Status History(Connection& connection, const Arguments& arguments) {
  HS_ASSIGN_OR_RETURN(const v1::Job job, connection.Get(arguments.job));
  return connection.ReadHistory(job, [&](const v1::GetHistoryResponse& page) {
    std::string lines;
    for (const v1::Event& event : page.events())
      lines += (arguments.json ? HistoryLine(event) : HistoryText(event)) + "\n";
    Print(lines);
  });
}

Status Explain(Connection& connection, const Arguments& arguments) {
  HS_ASSIGN_OR_RETURN(const v1::Job job, connection.Get(arguments.job));
  RunReport story("halfstep resume " + job.id());
  HS_RETURN_IF_ERROR(connection.ReadHistory(job, [&](const v1::GetHistoryResponse& page) {
    for (const v1::Event& event : page.events()) story.Add(event);
  }));
  arguments.json ? PrintJson(story.AsJson()) : Print(story.AsText());
  return OkStatus();
}

Status ExplainFolder(const Arguments& arguments) {
  std::error_code error;
  const Path path = std::filesystem::is_directory(arguments.job, error)
                        ? JobFolder{arguments.job}.history()
                        : Path(arguments.job);
  RunReport story("halfstep run <the same job file and flags>");
  HS_RETURN_IF_ERROR(ReadHistoryFile(path, [&](const v1::Event& event) { story.Add(event); }));
  arguments.json ? PrintJson(story.AsJson()) : Print(story.AsText());
  return OkStatus();
}

Status Doctor(const Arguments& arguments) {
  HS_ASSIGN_OR_RETURN(const Path worker, SiblingProgram("halfstep-worker"));
  execl(worker.c_str(), worker.c_str(), "--doctor", "--device", arguments.device.c_str(),
        arguments.json ? "--json" : nullptr, nullptr);
  return ErrnoError(fmt::format("cannot run {}", worker.string()));
}

Status ExamineCluster(Connection& connection, const Arguments& arguments) {
  v1::Probe probe;
  probe.mutable_doctor()->set_workers(arguments.doctor_workers);
  HS_ASSIGN_OR_RETURN(const v1::ProbeResult result, connection.RunProbe(probe));
  std::vector<Row> rows = {{"WORKER", "RESULT", "CHECK", "DETAIL"}};
  int64_t failures = 0;
  for (const v1::CheckResult& found : result.checkup().findings()) {
    rows.push_back({found.worker(), found.result(), found.check(), found.detail()});
    failures += found.result() == "fail" ? 1 : 0;
    if (arguments.json) PrintJson(ToJson(found));
  }
  if (!arguments.json) Print(Table(std::move(rows)));
  return failures == 0
             ? OkStatus()
             : Error(StatusCode::kFailedPrecondition, "{} failed", Count(failures, "check"));
}

Status Delete(Connection& connection, const Arguments& arguments) {
  HS_ASSIGN_OR_RETURN(const v1::Job job, connection.Delete(arguments.job));
  arguments.json
      ? PrintJson(ToJson(job))
      : Print(Printable(fmt::format("deleted {}, and its files in {}", job.id(), job.folder())) +
              "\n");
  return OkStatus();
}

Status Workers(Connection& connection, const Arguments& arguments) {
  if (!arguments.cordon.empty()) HS_RETURN_IF_ERROR(connection.Cordon(arguments.cordon, false));
  if (!arguments.uncordon.empty()) HS_RETURN_IF_ERROR(connection.Cordon(arguments.uncordon, true));
  HS_ASSIGN_OR_RETURN(const v1::ListWorkersResponse workers, connection.ListWorkers());
  arguments.json ? PrintJson(ToJson(workers).value("workers", Json::array()))
                 : Print(WorkerTable(workers));
  return OkStatus();
}

}  // namespace halfstep::cli
