#include "cli/local/local_run.h"

#include <absl/time/clock.h>

#include <algorithm>
#include <utility>

#include "cli/local/local_cluster.h"
#include "cli/local/script_command.h"
#include "cli/local/script_workers.h"
#include "cli/render/display.h"
#include "cli/render/follower.h"
#include "cli/rpc/connection.h"
#include "common/process/signals.h"
#include "common/spec/changes.h"
#include "common/spec/job_file.h"
#include "common/spec/spec.h"
#include "common/spec/words.h"
#include "common/storage/folder.h"

namespace halfstep::cli {
namespace {

constexpr absl::Duration kPollInterval = absl::Milliseconds(100);
constexpr absl::Duration kJoinTimeout = absl::Seconds(300);

StatusOr<v1::JobSpec> CheckSpec(const RunOptions& options, JobFile file) {
  for (const std::string& note : file.notes) Remark(note);
  HS_RETURN_IF_ERROR(AnchorPaths(options.job, file.spec));
  HS_ASSIGN_OR_RETURN(const v1::JobSpec resolved, ResolveSpec(file.spec));
  HS_RETURN_IF_ERROR(CheckEnoughWorkers(resolved, options.workers));
  return file.spec;
}

std::vector<std::string> CoordinatorFlags(const RunOptions& options) {
  std::vector<std::string> flags;
  if (!options.archive.empty()) flags.push_back("--archive=" + options.archive);
  for (const std::string& remote : options.data_remotes) flags.push_back("--data-remote=" + remote);
  return flags;
}

class Runner {
 public:
  Runner(const RunOptions& options, bool json, LocalCluster& cluster)
      : options_(options),
        json_(json),
        cluster_(cluster),
        connection_(cluster.address()),
        follower_(json) {}

  Status RunJobFile(const v1::JobSpec& spec) {
    HS_ASSIGN_OR_RETURN(const std::optional<v1::Job> earlier, StopEarlierJob());
    HS_ASSIGN_OR_RETURN(const v1::JobSpec resolved, ResolveSpec(spec));
    const bool resumes = earlier && !earlier->engine().empty() && !earlier->checkpoints().empty() &&
                         options_.from_step != 0;
    const EngineChoice choice = resumes ? EngineChoice{earlier->engine(), earlier->engine_reason()}
                                        : FirstEngineFor(resolved);
    HS_ASSIGN_OR_RETURN(const std::vector<std::string> flags, FlagsFor(choice));
    HS_RETURN_IF_ERROR(cluster_.AddWorkers(options_.workers, flags));
    v1::Job job;
    return Train(earlier, spec, job);
  }

  Status RunScript() {
    scripts_.emplace(
        cluster_,
        ScriptOptions{options_.job, options_.script_arguments, options_.workers,
                      options_.worker.threads, options_.worker.device, options_.mailbox},
        [this](const std::string& line) { Say(line); });
    v1::Job job;
    const Status outcome = TrainScript(*scripts_, job);
    return scripts_->Finish(outcome, job);
  }

 private:
  StatusOr<std::vector<std::string>> FlagsFor(const EngineChoice& choice) {
    HS_ASSIGN_OR_RETURN(std::vector<std::string> flags,
                        WorkerFlags(choice, options_.worker, options_.workers));
    if (choice.engine != kNativeEngine)
      Say(fmt::format("engine: {}, because {}", choice.engine, choice.reason));
    engine_ = choice.engine;
    return flags;
  }

  // Gives `job` the workers of its engine, if that has turned out to be another.
  Status FollowEngine(const v1::Job& job) {
    if (job.engine().empty() || job.engine() == engine_ || HasEnded(job.state())) return OkStatus();
    const StatusOr<std::vector<std::string>> flags = FlagsFor({job.engine(), job.engine_reason()});
    if (!flags.ok()) {
      connection_.Cancel(ById(job.id()), /*skip_checkpoint=*/true).IgnoreError();
      return flags.status();
    }
    HS_RETURN_IF_ERROR(cluster_.ReplaceWorkers(*flags));
    return AwaitWorkers();
  }

  Status TrainScript(ScriptWorkers& scripts, v1::Job& job) {
    HS_ASSIGN_OR_RETURN(const std::optional<v1::Job> earlier, StopEarlierJob());
    HS_ASSIGN_OR_RETURN(const std::string text, scripts.Start());
    HS_ASSIGN_OR_RETURN(JobFile file,
                        ParseJobText(text, options_.overrides, Path(options_.job).stem()));
    HS_ASSIGN_OR_RETURN(const v1::JobSpec spec, CheckSpec(options_, std::move(file)));
    return Train(earlier, spec, job);
  }

  // Submits `spec` or resumes the `earlier` job with it, and leaves the job's last state in `job`.
  Status Train(const std::optional<v1::Job>& earlier, const v1::JobSpec& spec, v1::Job& job) {
    HS_RETURN_IF_ERROR(AwaitWorkers());
    Say("the page is at " + cluster_.page());
    HS_ASSIGN_OR_RETURN(job, earlier ? Resume(*earlier, spec) : Submit(spec));
    HS_ASSIGN_OR_RETURN(job, Follow(job, earlier ? earlier->history_size() : 0));
    follower_.ClearBar();
    if (!stop_announced_ && stop_.made()) Say("stopping after a checkpoint");
    Status archived = AwaitArchive(job);
    if (job.state() != v1::JOB_STATE_SUCCEEDED && !archived.ok()) Say(Message(archived));
    if (stop_.made() && job.state() == v1::JOB_STATE_CANCELLED) {
      HS_RETURN_IF_ERROR(daemon_failure_);
      return Error(StatusCode::kCancelled, "stopped; the same command {}",
                   job.checkpoints().empty()
                       ? "starts again"
                       : fmt::format("goes on from step {}", *job.checkpoints().rbegin()));
    }
    HS_RETURN_IF_ERROR(Outcome(job));
    const JobFolder folder{options_.folder};
    Say(fmt::format("done: the model is in {}{}", folder.model().string(),
                    job.adapter_files().empty()
                        ? ""
                        : ", and its PEFT adapter in " + folder.adapter().string()));
    return archived;
  }

  // Waits until the archive has all that `job`, which has ended, has left in its folder.
  Status AwaitArchive(v1::Job job) {
    if (!job.has_archive() || job.invalid()) return OkStatus();
    if (job.archive().pending()) Say("copying to the archive");
    bool has_said_why = false;
    const bool was_stopped = stop_.made();
    const absl::Time deadline = absl::Now() + absl::Seconds(options_.archive_seconds);
    while (job.archive().pending() && absl::Now() < deadline && !stop_.demands() &&
           stop_.made() == was_stopped) {
      stop_.Await(kPollInterval);
      for (const std::string& line : cluster_.RestartExited().messages) Say(line);
      job = connection_.Get(ById(job.id())).value_or(job);
      if (job.archive().has_error() && !std::exchange(has_said_why, true))
        Say(fmt::format("trying again for up to {} seconds: {}", options_.archive_seconds,
                        job.archive().error()));
    }
    if (job.archive().pending())
      return Error(StatusCode::kUnavailable,
                   "the archive is behind ({}); all is safe in {}, and the same command copies it",
                   ArchiveText(job.archive()), options_.folder);
    if (!job.checkpoints().empty()) Say("archived " + ArchiveText(job.archive()));
    return OkStatus();
  }

  void Say(const std::string& line) {
    follower_.ClearBar();
    json_ ? Remark(line) : Print(Printable(line) + "\n");
  }

  // The job of a run that was killed is still in the queue. It must not start before all workers
  // are there, nor with its old spec.
  StatusOr<std::optional<v1::Job>> StopEarlierJob() {
    HS_ASSIGN_OR_RETURN(const v1::ListJobsResponse listed, connection_.ListJobs());
    const auto own = std::ranges::find(listed.jobs(), ".", &v1::Job::folder);
    if (own == listed.jobs().end()) return std::nullopt;
    if (HasEnded(own->state())) return *own;
    HS_ASSIGN_OR_RETURN(v1::Job stopped,
                        connection_.Cancel(ById(own->id()), /*skip_checkpoint=*/true));
    return stopped;
  }

  Status AwaitWorkers() {
    const int max_restarts = restarts_ + 3 * (options_.workers + 1);
    for (const absl::Time deadline = absl::Now() + kJoinTimeout;
         absl::Now() < deadline && restarts_ <= max_restarts;) {
      HS_RETURN_IF_ERROR(RestartDaemons());
      const StatusOr<v1::ListWorkersResponse> joined = connection_.ListWorkers();
      if (joined.ok() && joined->workers_size() >= options_.workers) {
        for (const v1::Worker& worker : joined->workers()) {
          Say(fmt::format(
              "{}: {} ({}){}", worker.name(), worker.device_kind(), worker.device(),
              worker.device_reason().empty() ? "" : ", because " + worker.device_reason()));
        }
        return OkStatus();
      }
      if (AwaitStopSignal(absl::Milliseconds(10)) != 0)
        return absl::CancelledError("stopped before the job began");
    }
    return Error(StatusCode::kUnavailable, "the workers did not join; see {}/logs",
                 options_.folder);
  }

  StatusOr<v1::Job> Submit(const v1::JobSpec& spec) {
    if (options_.from_step)
      return Invalid("--from-step needs an earlier run in {}{}", options_.folder,
                     options_.archive.empty()
                         ? ""
                         : "; run once without it, to fetch the archive's checkpoints");
    v1::SubmitJobRequest request;
    *request.mutable_spec() = spec;
    request.set_folder(".");
    return connection_.Submit(request);
  }

  StatusOr<v1::Job> Resume(const v1::Job& earlier, const v1::JobSpec& spec) {
    v1::ResumeJobRequest request;
    request.set_job(earlier.id());
    *request.mutable_spec() = spec;
    if (const std::optional<int64_t> step = options_.from_step) {
      if (*step > 0 && std::ranges::count(earlier.checkpoints(), *step) == 0)
        return Invalid(
            "--from-step is {}, but {} has no such checkpoint; choose a step from its checkpoints "
            "folder, or 0 for the start",
            *step, options_.folder);
      request.set_from_step(*step);
    }
    const StatusOr<v1::ResumeJobResponse> resumed = connection_.Resume(request);
    HS_RETURN_IF_ERROR(
        Annotate(resumed.status(), fmt::format("the job in {} has changed", options_.folder)));
    if (!earlier.checkpoints().empty()) SayChanges(earlier, resumed->job().spec());
    return resumed->job();
  }

  // Compares `spec` with what the newest checkpoint of `job` was trained with, which a spec that
  // the workers then refused is not.
  void SayChanges(const v1::Job& job, const v1::JobSpec& spec) {
    const StatusOr<store::v1::Manifest> newest =
        ReadManifest(JobFolder{options_.folder}.checkpoint(*job.checkpoints().rbegin()));
    for (const std::string& change :
         DescribeChanges(newest.ok() ? newest->spec() : job.spec(), spec))
      Say("changed " + change);
  }

  Status RestartDaemons() {
    Status failure;
    for (const LocalCluster::RestartReport& report :
         {cluster_.RestartExited(),
          scripts_ ? scripts_->RestartExited() : LocalCluster::RestartReport()}) {
      for (const std::string& line : report.messages) Say(line);
      restarts_ += static_cast<int>(report.messages.size());
      failure.Update(report.failure);
    }
    return failure;
  }

  // The workers end with this process, so it gives up only when none is left to hold the weights.
  Status Supervise() {
    Status failure = RestartDaemons();
    if (!failure.ok() && !(scripts_ ? scripts_->AnyIsRunning() : cluster_.HasLiveWorker()))
      return failure;
    if (!failure.ok() && daemon_failure_.ok())
      Say(Message(failure) + "; trying again, since workers hold steps that are saved nowhere");
    daemon_failure_ = failure;
    // With a worker that cannot be had back, the others save what they have.
    if (!failure.ok() && cluster_.HasLiveCoordinator()) stop_.Make();
    return OkStatus();
  }

  void AnnounceStop() {
    if (stop_.made() && !std::exchange(stop_announced_, true))
      Say("stopping after a checkpoint; press Ctrl-C again to stop without one");
  }

  // It polls, so that one thread can also mind signals and children, and outlast a coordinator.
  StatusOr<v1::Job> Follow(v1::Job job, int64_t seen) {
    for (bool is_new = seen == 0;;) {
      HS_RETURN_IF_ERROR(Supervise());
      // A coordinator that is stopping or dying can fail a call with nearly any code.
      Status polled = Poll(job, seen);
      if (!polled.ok() && stop_.demands()) return absl::CancelledError("stopped");
      if (absl::IsInvalidArgument(polled)) return polled;
      if (polled.ok()) HS_RETURN_IF_ERROR(FollowEngine(job));
      // The first checkpoints that a new job has may be an archive's.
      if (job.has_archive() && !job.checkpoints().empty() && std::exchange(is_new, false))
        SayChanges(job, job.spec());
      if (polled.ok() && seen < job.history_size()) {
        stop_.Await(absl::ZeroDuration());
        continue;
      }
      if (polled.ok() && HasEnded(job.state())) return job;
      stop_.Await(kPollInterval);
      if (stop_.settled()) AnnounceStop();
    }
  }

  Status Poll(v1::Job& job, int64_t& seen) {
    if (stop_.made() && sent_skip_checkpoint_ != stop_.demands()) {
      const Status cancelled = connection_.Cancel(ById(job.id()), stop_.demands()).status();
      // It may just have ended.
      if (!absl::IsFailedPrecondition(cancelled)) HS_RETURN_IF_ERROR(cancelled);
      sent_skip_checkpoint_ = stop_.demands();
    }
    HS_ASSIGN_OR_RETURN(job, connection_.Get(job.id()));
    HS_ASSIGN_OR_RETURN(v1::GetHistoryResponse page, connection_.History(job.id(), seen));
    seen = page.events().empty() ? job.history_size() : page.events().rbegin()->index();
    v1::WatchJobResponse update;
    *update.mutable_job() = job;
    // The job waits for workers of another engine, which FollowEngine is about to start.
    if (!job.engine().empty() && job.engine() != engine_) update.mutable_job()->clear_reason();
    update.mutable_events()->Swap(page.mutable_events());
    follower_.Show(update);
    return OkStatus();
  }

  const RunOptions& options_;
  const bool json_;
  LocalCluster& cluster_;
  Connection connection_;
  Follower follower_;
  std::string engine_;  // That the workers have.
  int restarts_ = 0;
  StopRequest stop_;
  bool stop_announced_ = false;
  std::optional<bool> sent_skip_checkpoint_;  // Of the last cancellation that was accepted.
  Status daemon_failure_;
  std::optional<ScriptWorkers> scripts_;  // If the workers are a script's processes.
};

}  // namespace

Status RunLocally(const RunOptions& options, bool json) {
  if (options.mailbox.empty())
    HS_RETURN_IF_ERROR(CheckScript(options.job, options.script_arguments));
  std::optional<v1::JobSpec> spec;
  if (!IsScript(options.job) && options.mailbox.empty()) {
    HS_ASSIGN_OR_RETURN(JobFile file, ReadJobFile(options.job, options.overrides));
    HS_ASSIGN_OR_RETURN(spec, CheckSpec(options, std::move(file)));
  }
  if (options.folder.empty()) return Invalid("--dir is empty; name a folder for the run");
  if (!spec && options.worker.trusts_remote_code)
    return Invalid("--trust-remote-code is for a job file; a script decides that itself");
  if (spec) HS_RETURN_IF_ERROR(DownloadModels(*spec));
  CatchStopSignals();
  HS_ASSIGN_OR_RETURN(const std::unique_ptr<LocalCluster> cluster,
                      LocalCluster::Start(options.folder, CoordinatorFlags(options)));
  Runner runner(options, json, *cluster);
  return spec ? runner.RunJobFile(*spec) : runner.RunScript();
}

}  // namespace halfstep::cli
