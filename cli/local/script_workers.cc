#include "cli/local/script_workers.h"

#include <absl/time/clock.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "common/host.h"
#include "common/json_text.h"
#include "common/process/python.h"
#include "common/process/signals.h"
#include "common/spec/json.h"
#include "common/spec/spec.h"

namespace halfstep::cli {
namespace {

constexpr absl::Duration kMailInterval = absl::Milliseconds(20);
// How long the other processes get to exit after the main one, or all after a job that failed.
constexpr absl::Duration kExitPatience = absl::Seconds(30);
// How long they get after a signal has stopped the job.
constexpr absl::Duration kStopPatience = absl::Seconds(3);
constexpr int kMaxFailedStarts = 3;

}  // namespace

ScriptWorkers::ScriptWorkers(LocalCluster& cluster, ScriptOptions options, Printer print)
    : cluster_(cluster),
      options_(std::move(options)),
      print_(std::move(print)),
      mailbox_(options_.mailbox.empty() ? cluster.folder() / "state" : Path(options_.mailbox)) {
  for (int i = 0; i < options_.count; ++i) {
    const std::string name = fmt::format("worker-{}", i);
    workers_.push_back({name, LogRelay(cluster.LogOf(name))});
  }
}

Status ScriptWorkers::WriteLaunchFile(const Worker& worker) const {
  return WriteFileAtomically(Mail(worker.name + ".launch"),
                             Dump({{"name", worker.name},
                                   {"coordinator", cluster_.address().ToString()},
                                   {"wants_gpu", options_.device.starts_with("cuda")},
                                   {"threads", std::max(1, UsableCores() / options_.count)}}));
}

StatusOr<Process> ScriptWorkers::Launch(size_t index) {
  Worker& worker = workers_[index];
  if (worker.failed_starts >= kMaxFailedStarts) {
    return Error(StatusCode::kAborted, "{} no longer starts; see {}", worker.name,
                 cluster_.LogOf(worker.name).string());
  }
  worker.ready = false;
  HS_RETURN_IF_ERROR(RemoveTree(Mail(worker.name + ".ready")));
  HS_ASSIGN_OR_RETURN(const Path python, FindPython());
  HS_ASSIGN_OR_RETURN(
      std::vector<std::string> variables,
      PythonEnvironment(options_.device, options_.threads, static_cast<int>(index)));
  variables.push_back("HALFSTEP_LAUNCH=" + Mail(worker.name + ".launch").string());
  std::vector<std::string> arguments = {"--", options_.script};
  arguments.insert(arguments.end(), options_.arguments.begin(), options_.arguments.end());
  return Process::Start(python, arguments, cluster_.LogOf(worker.name),
                        {.variables = std::move(variables), .is_foreign = true});
}

StatusOr<std::string> ScriptWorkers::Start() {
  HS_RETURN_IF_ERROR(RemoveTree(Mail("outcome")));
  for (size_t i = 0; i < workers_.size(); ++i) {
    HS_RETURN_IF_ERROR(WriteLaunchFile(workers_[i]));
    if (options_.mailbox.empty())
      HS_RETURN_IF_ERROR(supervisor_.Add([this, i](bool /*is_retry*/) { return Launch(i); }));
  }
  // A script that has started this program has the only replica, so nothing is left without it.
  if (!options_.mailbox.empty()) prctl(PR_SET_PDEATHSIG, SIGKILL);
  while (true) {
    for (size_t i = 0; i < supervisor_.size(); ++i) {
      if (const std::optional<int> ended = supervisor_.WaitStatus(i)) {
        Collect().IgnoreError();
        return ExplainEarlyExit(i, *ended);
      }
    }
    HS_RETURN_IF_ERROR(Collect());
    if (std::ranges::all_of(workers_, &Worker::ready)) return job_text_;
    if (AwaitStopSignal(kMailInterval) != 0)
      return absl::CancelledError("stopped before the job began");
  }
}

Status ScriptWorkers::ExplainEarlyExit(size_t index, int wait_status) const {
  if (wait_status == 0) {
    return Invalid(
        "{} ended without calling halfstep.torch.fit or adopt(trainer).train(); call one of them "
        "in place of the script's training loop",
        options_.script);
  }
  const bool is_invalid = WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == 2;
  return Error(is_invalid ? StatusCode::kInvalidArgument : StatusCode::kAborted,
               "{} {} before it began to train, as {}", options_.script, EndingText(wait_status),
               workers_[index].name);
}

Status ScriptWorkers::Collect() {
  bool has_news = false;
  for (Worker& worker : workers_) {
    for (const std::string& line : worker.log.TakeLines())
      print_(workers_.size() > 1 ? fmt::format("{}| {}", worker.name, line) : line);
    if (worker.ready) continue;
    const StatusOr<std::string> text = ReadFile(Mail(worker.name + ".ready"), 2 * kMaxSpecBytes);
    if (absl::IsNotFound(text.status())) continue;
    HS_RETURN_IF_ERROR(text.status());
    HS_ASSIGN_OR_RETURN(const nlohmann::json ready, ParseJsonObject(*text));
    job_text_ = ready.value("job", "");
    worker.metrics = ready.value("metrics", "");
    worker.ready = has_news = true;
    worker.failed_starts = 0;
  }
  return has_news ? Publish() : OkStatus();
}

Status ScriptWorkers::Publish() {
  std::vector<LocalCluster::ListedWorker> listed;
  listed.reserve(workers_.size());
  for (size_t i = 0; i < workers_.size(); ++i)
    listed.push_back(
        {i < supervisor_.size() ? supervisor_.pid(i) : getppid(), workers_[i].metrics});
  return cluster_.ListScriptWorkers(std::move(listed));
}

LocalCluster::RestartReport ScriptWorkers::RestartExited() {
  // Neither a full disk nor a run.json that is out of date is a reason to stop the job.
  Collect().IgnoreError();
  std::vector<bool> was_ready;
  was_ready.reserve(workers_.size());
  for (const Worker& worker : workers_) was_ready.push_back(worker.ready);
  const Supervisor::Report polled = supervisor_.Poll();
  LocalCluster::RestartReport report{.failure = polled.failure};
  for (const Supervisor::Exit& exit : polled.restarted) {
    Worker& worker = workers_[exit.child];
    if (!was_ready[exit.child] && WIFEXITED(exit.wait_status)) ++worker.failed_starts;
    report.messages.push_back(
        fmt::format("{} {}, and was restarted", worker.name, EndingText(exit.wait_status)));
  }
  if (!polled.restarted.empty()) Publish().IgnoreError();
  return report;
}

Status ScriptWorkers::Finish(const Status& outcome, const v1::Job& job) {
  const char* kind = outcome.ok()                       ? "succeeded"
                     : absl::IsInvalidArgument(outcome) ? "invalid"
                     : absl::IsCancelled(outcome)       ? "interrupted"
                                                        : "failed";
  const Status told = WriteFileAtomically(
      Mail("outcome"), Dump({{"kind", kind}, {"message", Message(outcome)}, {"job", ToJson(job)}}));
  if (!told.ok()) return outcome.ok() ? told : outcome;
  // A script that has started this program reports the outcome itself.
  if (!options_.mailbox.empty()) return OkStatus();

  const auto main = static_cast<size_t>(
      std::ranges::find(workers_, job.export_source().worker(), &Worker::name) - workers_.begin());
  const bool has_main = outcome.ok() && main < supervisor_.size();
  // Only a process that has been training has anything to say of a failure.
  const auto is_awaited = [&](size_t i) {
    return supervisor_.IsRunning(i) && (outcome.ok() || (workers_[i].ready && !job.id().empty()));
  };
  absl::Time deadline = absl::Now() + (absl::IsCancelled(outcome) ? kStopPatience : kExitPatience);
  while (absl::Now() < deadline) {
    const bool waits =
        std::ranges::any_of(std::views::iota(size_t{0}, supervisor_.size()), is_awaited);
    Collect().IgnoreError();
    if (!waits) break;
    if (has_main && supervisor_.IsRunning(main)) deadline = absl::Now() + kExitPatience;
    if (AwaitStopSignal(kMailInterval) == 0) continue;
    return outcome.ok() ? absl::CancelledError("stopped the script after its training had ended")
                        : outcome;
  }
  for (size_t i = 0; outcome.ok() && i < supervisor_.size(); ++i) {
    const int ended = supervisor_.WaitStatus(i).value_or(0);
    if (ended != 0 && (i == main || WIFEXITED(ended))) {
      return Error(StatusCode::kAborted, "the model is trained, but then {} {}, as {}",
                   options_.script, EndingText(ended), workers_[i].name);
    }
  }
  return outcome;
}

}  // namespace halfstep::cli
