#include "coordinator/cluster/cluster.h"

#include <algorithm>

#include "common/spec/amendment.h"
#include "common/spec/protocol.h"
#include "common/spec/spec.h"
#include "common/spec/words.h"
#include "coordinator/cluster/dispatch.h"
#include "coordinator/job/commands.h"
#include "coordinator/job/generations.h"
#include "coordinator/job/members.h"

namespace halfstep::coordinator {
namespace {

constexpr int kHeartbeatsPerTimeout = 10;
constexpr int kHeartbeatsPerShortTimeout = 5;

template <typename Response>
Status Relate(const StatusOr<Changes>& changes, Response& response) {
  if (changes.ok()) response.mutable_changes()->Assign(changes->begin(), changes->end());
  return changes.status();
}

// A spec that is wrong in other ways is left for the command itself to refuse.
Status CheckLimits(const OwnerLimits& limits, const JobParts& job, const v1::JobSpec& spec,
                   const v1::Amendment& amendment) {
  StatusOr<v1::JobSpec> next = ResolveSpec(spec);
  if (next.ok()) next = Amend(*std::move(next), amendment);
  return next.ok() ? limits.Check(job.owner, *next, job.has_own_workers) : OkStatus();
}

// Returns a worker that has reconnected to the job whose replica it `kept`. If that has no use for
// it, tells it to drop the replica.
void TakeBack(Context& context, WorkerId id, const worker::v1::RejoinInfo& kept, JobTable& jobs,
              WorkerRegistry& workers) {
  const v1::Worker& worker = workers.workers().at(id);
  Job* job = jobs.FindById(kept.task().job_id());
  const auto is_like = [&](const Member& member) {
    return workers.workers().at(member.id).device_kind() == worker.device_kind() &&
           member.engine == worker.engine();
  };
  bool readmitted = false;
  if (job != nullptr && DedicatedFolderOf(job->view()) == DedicatedFolderOf(worker) &&
      job->parts().engine.Accepts(worker.engine()) &&
      (job->parts().members().empty() || is_like(job->parts().members().front()))) {
    const Member member = MemberFor(id, worker);
    job->HandleIf(context, [&](Transaction& tx) { return readmitted = Readmit(tx, member, kept); });
  }
  if (readmitted) {
    workers.Assign(id, job->view().id());
    Reclaim(*job, jobs, workers);
    return;
  }
  Send release{.to = {id}};
  *release.message.mutable_directive() =
      ReleaseFrom(kept.task().job_id(), kept.task().generation());
  context.effects.emplace_back(std::move(release));
}

}  // namespace

Cluster::Cluster(Context& context, Sandbox sandbox, SavedState saved, Timeouts timeouts,
                 std::string tag, OwnerLimits limits)
    : timeouts_(timeouts),
      last_tick_(context.now),
      jobs_(std::move(sandbox), std::move(tag), std::move(limits)),
      workers_(std::move(saved.cordons)) {
  for (const store::v1::JobRecord& record : saved.jobs) {
    const std::vector<std::string> absent(record.job().workers().begin(),
                                          record.job().workers().end());
    const worker::v1::ProgressRecord& progress_record = saved.progress_records[record.job().id()];
    Job* job = jobs_.Restore(record, progress_record);
    if (job == nullptr || job->parts().lifecycle.stopped()) continue;
    job->Handle(context, [&](Transaction& tx) { OnRestarted(tx, absent, timeouts_.reconnect); });
    jobs_.UpdateQueue(*job);
  }
  Dispatch(context, jobs_, workers_, probes_);
}

Status Cluster::CheckInvariants() const {
  HS_RETURN_IF_ERROR(jobs_.CheckInvariants());
  HS_RETURN_IF_ERROR(workers_.CheckInvariants());
  std::map<WorkerId, std::string> employers = jobs_.Employers();
  for (const auto& [id, worker] : workers_.workers()) {
    const auto employer = employers.extract(id);
    if (worker.job_id() != (employer ? employer.mapped() : "") || (employer && probes_.Holds(id)))
      return absl::InternalError("a worker is not assigned to the job that has it");
  }
  return employers.empty() ? OkStatus() : absl::InternalError("a job has a worker that is gone");
}

v1::ListWorkersResponse Cluster::ListWorkers() const {
  v1::ListWorkersResponse response;
  std::set<std::string> absent;
  for (const v1::Worker& cordon : workers_.cordons().workers()) absent.insert(cordon.name());
  for (const auto& [id, worker] : workers_.workers()) {
    v1::Worker& shown = *response.add_workers() = worker;
    if (probes_.Holds(id)) shown.set_job_id("probe");
    absent.erase(worker.name());
  }
  response.mutable_absent_cordoned()->Assign(absent.begin(), absent.end());
  return response;
}

// Commands.

StatusOr<v1::SubmitJobResponse> Cluster::Submit(Context& context,
                                                const v1::SubmitJobRequest& request) {
  bool is_new = false;
  HS_ASSIGN_OR_RETURN(Job* const job, jobs_.Submit(request, context, is_new));
  if (is_new) {
    job->Handle(context, OnSubmitted);
    Dispatch(context, jobs_, workers_, probes_);
  }
  v1::SubmitJobResponse response;
  *response.mutable_job() = job->view();
  return response;
}

template <typename Response, typename Handler>
StatusOr<Response> Cluster::RunCommand(Context& context, const std::string& name, Handler handler) {
  HS_ASSIGN_OR_RETURN(Job* const job, jobs_.Find(name, context.caller));
  Response response;
  Status status;
  job->HandleIf(context, [&](Transaction& tx) { return (status = handler(tx, response)).ok(); });
  HS_RETURN_IF_ERROR(status);
  Reclaim(*job, jobs_, workers_);
  Dispatch(context, jobs_, workers_, probes_);
  *response.mutable_job() = job->view();
  return response;
}

StatusOr<v1::CancelJobResponse> Cluster::Cancel(Context& context,
                                                const v1::CancelJobRequest& request) {
  HS_RETURN_IF_ERROR(jobs_.CheckUnambiguous(request.job(), context.caller, /*live_only=*/true));
  return RunCommand<v1::CancelJobResponse>(context, request.job(),
                                           [&](Transaction& tx, auto& /*response*/) {
                                             return CancelJob(tx, request.skip_checkpoint());
                                           });
}

StatusOr<v1::PauseJobResponse> Cluster::Pause(Context& context,
                                              const v1::PauseJobRequest& request) {
  return RunCommand<v1::PauseJobResponse>(
      context, request.job(), [](Transaction& tx, auto& /*response*/) { return PauseJob(tx); });
}

StatusOr<v1::CheckpointJobResponse> Cluster::Checkpoint(Context& context,
                                                        const v1::CheckpointJobRequest& request) {
  return RunCommand<v1::CheckpointJobResponse>(
      context, request.job(),
      [](Transaction& tx, auto& /*response*/) { return RequestCheckpoint(tx); });
}

StatusOr<v1::ExportJobResponse> Cluster::Export(Context& context,
                                                const v1::ExportJobRequest& request) {
  return RunCommand<v1::ExportJobResponse>(
      context, request.job(), [&](Transaction& tx, auto& /*response*/) {
        if (tx.job.lifecycle.state() == Lifecycle::State::kEnded)
          HS_RETURN_IF_ERROR(jobs_.CheckRoom());
        return RequestExport(tx, request);
      });
}

StatusOr<v1::UpdateJobResponse> Cluster::Update(Context& context,
                                                const v1::UpdateJobRequest& request) {
  return RunCommand<v1::UpdateJobResponse>(
      context, request.job(), [&](Transaction& tx, auto& response) {
        HS_RETURN_IF_ERROR(CheckLimits(jobs_.limits(), tx.job, tx.job.spec(), request.amendment()));
        return Relate(UpdateJob(tx, request.amendment()), response);
      });
}

StatusOr<v1::ResumeJobResponse> Cluster::Resume(Context& context,
                                                const v1::ResumeJobRequest& request) {
  return RunCommand<v1::ResumeJobResponse>(
      context, request.job(), [&](Transaction& tx, auto& response) {
        if (tx.job.lifecycle.state() == Lifecycle::State::kEnded)
          HS_RETURN_IF_ERROR(jobs_.CheckRoom());
        HS_RETURN_IF_ERROR(CheckLimits(jobs_.limits(), tx.job,
                                       request.has_spec() ? request.spec() : tx.job.spec(),
                                       request.amendment()));
        return Relate(ResumeJob(tx, request), response);
      });
}

StatusOr<v1::CordonWorkerResponse> Cluster::Cordon(Context& context,
                                                   const v1::CordonWorkerRequest& request) {
  if (!context.caller.owner.empty())
    return absl::PermissionDeniedError(
        "workers are shared, so only the plain submitter's token may cordon one");
  HS_ASSIGN_OR_RETURN(const std::vector<WorkerId> cordoned, workers_.Cordon(request));
  context.effects.emplace_back(SaveCordons{workers_.cordons()});
  for (const WorkerId id : cordoned) {
    const v1::Worker& worker = workers_.workers().at(id);
    Job* job = jobs_.FindById(worker.job_id());
    if (job == nullptr) continue;
    job->Handle(context, [&](Transaction& tx) { CordonMember(tx, id, worker.name()); });
    Reclaim(*job, jobs_, workers_);
  }
  Dispatch(context, jobs_, workers_, probes_);
  return v1::CordonWorkerResponse();
}

StatusOr<v1::DeleteJobResponse> Cluster::Delete(Context& context,
                                                const v1::DeleteJobRequest& request) {
  HS_RETURN_IF_ERROR(jobs_.CheckUnambiguous(request.job(), context.caller, /*live_only=*/false));
  HS_ASSIGN_OR_RETURN(const Job* const job, jobs_.Find(request.job(), context.caller));
  if (!job->ended()) {
    return Error(StatusCode::kFailedPrecondition, "{} is {}; end it first, with `halfstep cancel`",
                 job->view().id(), WordFor(job->view().state()));
  }
  v1::DeleteJobResponse response;
  *response.mutable_job() = job->view();
  context.effects.emplace_back(SaveJob{jobs_.Remove(*job)});
  return response;
}

StatusOr<int64_t> Cluster::StartProbe(Context& context, const v1::Probe& probe) {
  worker::v1::ProbeTask task;
  HS_ASSIGN_OR_RETURN(*task.mutable_probe(), ProbeRunner::Resolve(probe));
  jobs_.sandbox().For(context.caller.owner).CopyTo(task);
  const int64_t number = probes_.Add(std::move(task));
  Dispatch(context, jobs_, workers_, probes_);
  const std::optional<StatusOr<v1::ProbeResult>> refusal = probes_.Peek(number);
  if (!refusal) return number;
  probes_.Forget(context, number);
  return refusal->status();
}

// Workers.

Status Cluster::OnWorkerJoined(Context& context, WorkerId id, const worker::v1::Hello& hello,
                               const std::string& host) {
  HS_RETURN_IF_ERROR(workers_.Add(id, hello));
  Send welcome{.to = {id}};
  welcome.message.mutable_welcome()->set_observed_host(host);
  welcome.message.mutable_welcome()->set_heartbeat_seconds(
      absl::ToDoubleSeconds(std::min(timeouts_.heartbeat / kHeartbeatsPerTimeout,
                                     timeouts_.dispensable() / kHeartbeatsPerShortTimeout)));
  if (hello.worker().has_job_folder())
    welcome.message.mutable_welcome()->set_volume(jobs_.sandbox().volume);
  context.effects.emplace_back(std::move(welcome));
  if (hello.has_rejoin_info()) TakeBack(context, id, hello.rejoin_info(), jobs_, workers_);
  // A job that awaits a worker of this name, and has not got it back, need wait no longer.
  const v1::Worker& worker = workers_.workers().at(id);
  for (Job* job : jobs_.Queue()) {
    if (!job->parts().rejoin.awaiting() || worker.job_id() == job->view().id() ||
        DedicatedFolderOf(job->view()) != DedicatedFolderOf(worker))
      continue;
    job->HandleIf(context,
                  [&](Transaction& tx) { return tx.job.rejoin.OnConnected(worker.name()); });
    Reclaim(*job, jobs_, workers_);
  }
  Dispatch(context, jobs_, workers_, probes_);
  return OkStatus();
}

void Cluster::OnWorkerMessage(Context& context, WorkerId id, worker::v1::ConnectRequest message) {
  const auto worker = workers_.workers().find(id);
  if (worker == workers_.workers().end()) return;
  Job* job = jobs_.FindById(worker->second.job_id());
  if (job != nullptr && job->parts().drills.IsFrozen(id)) return;
  const bool begins_drain = workers_.OnMessage(id, message);
  bool frees_workers = begins_drain;
  if (job != nullptr) {
    begins_drain ? job->Handle(context, [&](Transaction& tx) { LetGo(tx, {id}); })
                 : job->OnMessage(context, id, std::move(message));
    frees_workers |= Reclaim(*job, jobs_, workers_);
    for (const WorkerId faulty : job->TakeFaulty()) {
      v1::CordonWorkerRequest request;
      request.set_worker(workers_.workers().at(faulty).name());
      // This fails only if thousands of workers are cordoned already.
      Cordon(context, request).IgnoreError();
    }
  } else if (!begins_drain && probes_.Holds(id)) {
    probes_.OnMessage(context, id, message);
    frees_workers = !probes_.Holds(id);
  }
  if (frees_workers) Dispatch(context, jobs_, workers_, probes_);
}

void Cluster::OnWorkerLost(Context& context, WorkerId id) {
  if (!workers_.workers().contains(id)) return;
  Drop(context, id, OkStatus());
  Dispatch(context, jobs_, workers_, probes_);
}

void Cluster::Drop(Context& context, WorkerId id, const Status& why) {
  if (!why.ok()) context.effects.emplace_back(Dismiss{id, why});
  probes_.OnWorkerLost(context, id);
  const v1::Worker lost = workers_.Remove(id);
  Job* job = jobs_.FindById(lost.job_id());
  if (job == nullptr) return;
  job->Handle(context, [&](Transaction& tx) { OnMemberLost(tx, id, lost.name(), why); });
  Reclaim(*job, jobs_, workers_);
}

// The disk and the clock.

void Cluster::OnFolderOpened(Context& context, const std::string& job_id,
                             StatusOr<FolderContents> contents) {
  Job& job = *jobs_.FindById(job_id);
  job.Handle(context, [&](Transaction& tx) { OnFolderRead(tx, std::move(contents)); });
  if (Reclaim(job, jobs_, workers_)) Dispatch(context, jobs_, workers_, probes_);
}

void Cluster::OnCommitted(Context& context, const std::string& job_id, const Status& status) {
  Job& job = *jobs_.FindById(job_id);
  job.OnCommitted(context, status);
  if (Reclaim(job, jobs_, workers_)) Dispatch(context, jobs_, workers_, probes_);
}

void Cluster::Warn(Context& context, const std::string& job_id, const std::string& message,
                   v1::WarningKind kind) {
  Job* job = jobs_.FindById(job_id);
  if (job == nullptr || job->parts().lifecycle.stopped()) return;
  job->HandleIf(context, [&](Transaction& tx) {
    tx.Warn(message, kind);
    return false;
  });
}

void Cluster::DropSilent(Context& context, absl::Duration elapsed) {
  const auto drop = [&](WorkerId id, absl::Duration timeout) {
    const v1::Worker& worker = workers_.workers().at(id);
    if (Job* job = jobs_.FindById(worker.job_id())) {
      job->HandleIf(context, [&](Transaction& tx) {
        OnMemberFrozen(tx, worker.name(), timeout);
        return false;
      });
    }
    Drop(context, id,
         Error(StatusCode::kUnavailable, "no heartbeat for {}", absl::FormatDuration(timeout)));
  };
  for (const WorkerId id : workers_.OnTick(elapsed, timeouts_.heartbeat))
    drop(id, timeouts_.heartbeat);
  // If the coordinator or the network is what lags, no worker is heard from, and none is dropped.
  const absl::Duration timeout = timeouts_.dispensable();
  for (Job* job : jobs_.Queue()) {
    for (const WorkerId id : FindDispensable(
             job->parts(), [&](WorkerId one) { return workers_.SilenceOf(one) > timeout; },
             [&](WorkerId one) { return workers_.SilenceOf(one) <= timeout / 2; })) {
      drop(id, timeout);
    }
  }
}

void Cluster::OnTick(Context& context) {
  const absl::Duration elapsed =
      std::clamp(context.now - std::exchange(last_tick_, context.now), absl::ZeroDuration(),
                 std::min(absl::Seconds(1), timeouts_.heartbeat / 2));
  DropSilent(context, elapsed);
  for (Job* job : jobs_.Queue()) {
    if (job->parts().lifecycle.stopped()) continue;
    std::vector<WorkerId> stragglers;
    job->HandleIf(context,
                  [&](Transaction& tx) { return (stragglers = PassTime(tx, elapsed)).empty(); });
    for (const WorkerId id : stragglers)
      Drop(context, id, absl::DeadlineExceededError("it held up a task"));
    Reclaim(*job, jobs_, workers_);
  }
  Dispatch(context, jobs_, workers_, probes_);
}

bool Cluster::Suspend(Context& context) {
  bool saved = true;
  for (Job* job : jobs_.Queue()) {
    job->Handle(context, [](Transaction& tx) {
      // A checkpoint that failed earlier is owed again, since this is the last chance.
      if (!std::exchange(tx.job.suspended, true)) tx.job.checkpointer.ForgetFailedStep();
    });
    Reclaim(*job, jobs_, workers_);
    saved &= IsSafeToExit(job->parts().Facts());
  }
  return saved;
}

}  // namespace halfstep::coordinator
