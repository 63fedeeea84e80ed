#include "cli/local/joined_worker.h"

#include <sys/wait.h>

#include <csignal>

#include "cli/render/display.h"
#include "cli/render/follower.h"
#include "common/checksum.h"
#include "common/process/process.h"
#include "common/process/signals.h"
#include "common/process/supervisor.h"
#include "common/spec/spec.h"
#include "common/spec/words.h"

namespace halfstep::cli {
namespace {

// Enough for the coordinator's pod to move to another node.
constexpr absl::Duration kCoordinatorPatience = absl::Minutes(5);
// Many processes share one token's rate limit.
constexpr absl::Duration kJobPollInterval = absl::Seconds(1);

Status Stopped() { return absl::CancelledError("stopped; the job goes on without this worker"); }

StatusOr<v1::Job> SubmitOnce(Connection& connection, const v1::JobSpec& spec) {
  v1::SubmitJobRequest request;
  *request.mutable_spec() = spec;
  request.set_has_own_workers(true);
  request.set_idempotency_key("join:" + ChecksumOf(spec.name()));
  const absl::Time deadline = absl::Now() + kCoordinatorPatience;
  for (bool is_first = true;; is_first = false) {
    StatusOr<v1::Job> job = connection.Submit(request);
    if (absl::IsAlreadyExists(job.status()))
      return Invalid(
          "a job named \"{}\" was joined with other settings; give this one another name, or "
          "`halfstep delete` that one",
          spec.name());
    if (!absl::IsUnavailable(job.status()) || absl::Now() > deadline) return job;
    if (is_first) Remark(Message(job.status()) + "; still trying");
    if (AwaitStopSignal(kJobPollInterval) != 0) return Stopped();
  }
}

StatusOr<Process> StartWorker(const v1::Job& job, const EngineChoice& choice,
                              const JoinedWorker& worker) {
  HS_ASSIGN_OR_RETURN(std::vector<std::string> flags, WorkerFlags(choice, worker.options, 1));
  if (worker.allows_downloads && choice.engine != kNativeEngine)
    flags.emplace_back("--allow-downloads");
  flags.insert(flags.end(), {"--metrics=127.0.0.1:0", "--job-folder=" + job.folder()});
  flags.insert(flags.end(), worker.flags.begin(), worker.flags.end());
  HS_ASSIGN_OR_RETURN(const Path program, SiblingProgram("halfstep-worker"));
  return Process::Start(program, flags, {});
}

// Keeps the worker of `job` running until the job ends. `job` is kept up to date.
Status Serve(Connection& connection, const JoinedWorker& worker, v1::Job& job) {
  std::optional<Supervisor> supervisor;
  std::string engine;
  while (!HasEnded(job.state())) {
    const EngineChoice choice = job.engine().empty()
                                    ? FirstEngineFor(job.spec())
                                    : EngineChoice{job.engine(), job.engine_reason()};
    if (!supervisor || choice.engine != engine) {
      engine = choice.engine;
      supervisor.emplace(RestartBackoff{.min = absl::Milliseconds(100), .max = absl::Seconds(30)});
      HS_RETURN_IF_ERROR(supervisor->Add(
          [&job, &worker, choice](bool /*is_retry*/) { return StartWorker(job, choice, worker); }));
    }
    if (AwaitStopSignal(kJobPollInterval) != 0) {
      supervisor->SignalAll(SIGTERM);
      while (supervisor->AnyIsRunning()) absl::SleepFor(absl::Milliseconds(20));
      return Stopped();
    }
    // Any other error is that of a coordinator that is away, or whose tokens are being rotated.
    const StatusOr<v1::Job> polled = connection.Get(ById(job.id()));
    if (absl::IsInvalidArgument(polled.status())) return polled.status();
    if (polled.ok()) job = *polled;
    const Supervisor::Report report = supervisor->Poll();
    for (const Supervisor::Exit& exit : report.exited) {
      if (WIFEXITED(exit.wait_status) && WEXITSTATUS(exit.wait_status) == 2)
        return Invalid("the worker was refused; its reason is above");
      if (exit.wait_status == 0)
        return Stopped();  // A signal has reached it, and not this process.
      Remark("the worker " + EndingText(exit.wait_status));
    }
    HS_RETURN_IF_ERROR(report.failure);
  }
  return OkStatus();
}

}  // namespace

Status JoinJob(Connection& connection, const v1::JobSpec& spec, const JoinedWorker& worker) {
  HS_ASSIGN_OR_RETURN(v1::Job job, SubmitOnce(connection, spec));
  if (HasEnded(job.state()) && job.state() != v1::JOB_STATE_SUCCEEDED)
    Remark(fmt::format("`halfstep resume {}` queues the job again", job.id()));
  Print(Printable(fmt::format("joining {} ({})", job.id(), spec.name())) + "\n");
  HS_RETURN_IF_ERROR(Serve(connection, worker, job));
  HS_RETURN_IF_ERROR(Outcome(job));
  Print(Printable(fmt::format("{} succeeded; its model is in {}/model on the volume", job.id(),
                              job.folder())) +
        "\n");
  return OkStatus();
}

}  // namespace halfstep::cli
