#include "coordinator/server/event_loop.h"

#include <random>

#include "common/overloaded.h"
#include "common/process/log.h"
#include "common/report/event_text.h"
#include "common/spec/json.h"
#include "common/spec/protocol.h"
#include "common/spec/words.h"
#include "common/storage/model_files.h"
#include "coordinator/archive/remote_inputs.h"
#include "coordinator/store/volume.h"

namespace halfstep::coordinator {

EventLoop::EventLoop(Store store, SavedState saved, const Settings& settings,
                     ClusterMetrics& metrics)
    : sandbox_(settings.sandbox),
      journal_(std::move(store), sandbox_),
      metrics_(metrics),
      logs_(sandbox_.state_folder / "job-logs") {
  RemoveTree(RcloneScratch(sandbox_)).IgnoreError();
  if (!settings.archive.empty()) {
    archiver_.emplace(settings.archive, sandbox_, disk_,
                      [this](const std::string& id, const Status& why) {
                        const std::string text =
                            "cannot copy to the archive, and will try again: " + Message(why);
                        LogLine(Severity::kWarning, text, {.job = id});
                        Handle([&](Context& context) {
                          cluster_->Warn(context, id, text, v1::WARNING_KIND_ARCHIVE_FAILED);
                        });
                      });
  }
  Handle([&](Context& context) {
    cluster_ =
        std::make_unique<Cluster>(context, sandbox_, std::move(saved), settings.timeouts,
                                  fmt::format("-{:08x}", std::random_device()()), settings.limits);
    for (const v1::Job* job : cluster_->jobs().AllJobs()) {
      metrics_.ShowState(*job);
      if (archiver_) archiver_->OnSaved(*job, /*is_old=*/true);
    }
    metrics_.Count(*cluster_, context.now);
  });
}

// The threads that post to the disk's end first.
EventLoop::~EventLoop() {
  Freeze();
  preparations_.clear();
  archiver_.reset();
}

void EventLoop::Freeze() {
  const std::lock_guard lock(mutex_);
  frozen_ = true;
  for (const auto& [id, link] : links_) link->Cancel();
  links_.clear();
}

void EventLoop::Handle(absl::FunctionRef<void(Context&)> event) {
  const std::lock_guard lock(mutex_);
  if (frozen_) return;
  Context context{absl::Now()};
  event(context);
  CarryOutAll(context);
}

StatusOr<v1::WatchJobResponse> EventLoop::Read(const Caller& caller, const std::string& job,
                                               int64_t after_index, int64_t max_events) {
  if (after_index < 0) return Invalid("after_index is {}, but must not be negative", after_index);
  const std::lock_guard lock(mutex_);
  HS_ASSIGN_OR_RETURN(const v1::Job* view, cluster_->jobs().Get(job, caller.owner));
  HS_ASSIGN_OR_RETURN(std::vector<v1::Event> events,
                      journal_.ReadEvents(view->id(), after_index, max_events));
  v1::WatchJobResponse response;
  *response.mutable_job() = *view;
  AddArchiveState(*response.mutable_job());
  for (v1::Event& event : events) *response.add_events() = std::move(event);
  return response;
}

void EventLoop::OnWorkerJoined(WorkerId id, const std::shared_ptr<WorkerLink>& link,
                               const worker::v1::Hello& hello, const std::string& host) {
  Handle([&](Context& context) {
    const Status status = cluster_->OnWorkerJoined(context, id, hello, host);
    Log(status.ok() ? Severity::kInfo : Severity::kWarning, "worker {} at {} {}",
        hello.worker().name(), host, status.ok() ? "joined" : "was refused: " + Message(status));
    if (status.ok()) {
      metrics_.OnWorkerJoined(Abridge(Printable(hello.worker().name()), 200));
      links_[id] = link;
      if (cluster_->workers().HasNamesake(id)) {
        Log(Severity::kWarning,
            "another connected worker is named {}, so faults and cordons cannot tell the two "
            "apart; unless this one replaces that one, give each a name of its own",
            hello.worker().name());
      }
    } else {
      link->Close(status);
    }
  });
}

void EventLoop::OnWorkerMessage(WorkerId id, worker::v1::ConnectRequest message) {
  Handle([&](Context& context) {
    if (message.has_log()) return OnWorkerLog(id, message.log());
    cluster_->OnWorkerMessage(context, id, std::move(message));
  });
}

void EventLoop::OnWorkerLog(WorkerId id, const worker::v1::LogEntry& entry) {
  const auto& workers = cluster_->workers().workers();
  const auto worker = workers.find(id);
  if (worker == workers.end() || worker->second.job_id().empty()) return;
  logs_.Append(
      worker->second.job_id(),
      LogText(entry.is_warning() ? Severity::kWarning : Severity::kInfo,
              Abridge(entry.message(), kMaxLogEntryBytes), {.worker = worker->second.name()}));
}

void EventLoop::OnWorkerLost(WorkerId id) {
  Handle([&](Context& context) {
    links_.erase(id);
    cluster_->OnWorkerLost(context, id);
  });
}

void EventLoop::OnTick() {
  Handle([&](Context& context) {
    journal_.Retry(*cluster_);
    cluster_->OnTick(context);
    metrics_.Count(*cluster_, context.now);
    if (archiver_) metrics_.ShowArchive(archiver_->MeasureBacklog());
    board_.Publish(*cluster_, [this](v1::Job& job) { AddArchiveState(job); });
    preparations_.remove_if([](const std::future<void>& one) {
      return one.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
  });
}

void EventLoop::AddArchiveState(v1::Job& job) {
  if (archiver_) *job.mutable_archive() = archiver_->StateOf(job.id());
}

void EventLoop::OnJobSaved(const store::v1::JobRecord& record) {
  const std::string& id = record.job().id();
  if (archiver_) record.deleted() ? archiver_->Forget(id) : archiver_->OnSaved(record.job());
  if (!record.deleted()) return;
  metrics_.Forget(id);
  logs_.Remove(id);
}

void EventLoop::ReadFolder(const OpenFolder& open, const Status& prepared) {
  disk_.Post([this, open, prepared] {
    const Status allowed = prepared.ok() ? CheckWritable(sandbox_, open.folder) : prepared;
    const StatusOr<FolderContents> found = allowed.ok() ? CarryOut(open) : allowed;
    Handle([&](Context& context) { cluster_->OnFolderOpened(context, open.job_id, found); });
  });
}

void EventLoop::PrepareFolder(const OpenFolder& open) {
  if (!archiver_ && open.remote_inputs.empty()) return ReadFolder(open, OkStatus());
  const auto prepare = [this, open, job = **cluster_->jobs().Get(ById(open.job_id))] {
    const Rclone rclone(RcloneScratch(sandbox_), [&] {
      const std::lock_guard lock(mutex_);
      const StatusOr<const v1::Job*> now = cluster_->jobs().Get(ById(job.id()));
      return !frozen_ && now.ok() && !(*now)->cancelling() && !(*now)->pending().pause();
    });
    Status status = CheckWritable(sandbox_, open.folder);
    if (status.ok() && archiver_) status = archiver_->Open(rclone, job, open);
    if (status.ok()) status = FetchInputs(rclone, open.remote_inputs, sandbox_.remotes);
    ReadFolder(open, status);
  };
  preparations_.push_back(std::async(std::launch::async, prepare));
}

void EventLoop::CarryOutAll(Context& context) {
  for (Effect& effect : context.effects) {
    if (const auto* append = std::get_if<AppendEvent>(&effect)) Publish(*append);
    if (const auto* save = std::get_if<SaveJob>(&effect)) OnJobSaved(save->record);
    if (journal_.batch().Take(effect)) continue;
    if (journal_.batch().durable()) journal_.Flush(*cluster_);
    Act(effect);
  }
  // Last, so that workers are already on their next task while the history is written.
  journal_.Flush(*cluster_);
}

void EventLoop::Act(Effect& effect) {
  std::visit(
      Overloaded{[&](Send& send) {
                   const auto message =
                       std::make_shared<const worker::v1::ConnectResponse>(std::move(send.message));
                   for (const WorkerId id : send.to) {
                     if (const auto link = links_.find(id); link != links_.end())
                       link->second->Send(message);
                   }
                 },
                 [&](Dismiss& dismiss) {
                   if (const auto link = links_.extract(dismiss.worker))
                     link.mapped()->Close(dismiss.why);
                 },
                 [&](OpenFolder& open) { PrepareFolder(open); },
                 [&](Commit& commit) {
                   disk_.Post([this, commit] {
                     Status status =
                         commit.manifest
                             ? OkStatus()
                             : CheckNotRead(sandbox_, Uses(), commit.destination / kWeightsFile,
                                            commit.job_id);
                     if (status.ok()) status = CarryOut(commit);
                     Handle([&](Context& context) {
                       cluster_->OnCommitted(context, commit.job_id, status);
                     });
                   });
                 },
                 [&](Retire& retire) {
                   disk_.Post([this, retire] {
                     if (!sandbox_.Locate(retire.from).ok() || !sandbox_.Locate(retire.to).ok())
                       return;
                     if (const Status status = CarryOut(retire); !status.ok())
                       LogLine(Severity::kWarning, Message(status));
                   });
                 },
                 [&](StepMetrics& step_metrics) { metrics_.Observe(step_metrics); },
                 [](auto& /*recorded*/) {}},
      effect);
}

void EventLoop::Publish(const AppendEvent& appended) {
  const auto& [job_id, event] = appended;
  const v1::Job& job = **cluster_->jobs().Get(job_id);
  metrics_.Observe(job, event);
  if (event.attempt().verdict() == v1::VERDICT_APPLY || event.has_statistics()) return;
  LogSubject subject{.job = job_id,
                     .step = event.has_attempt() ? event.attempt().step() : job.progress().step()};
  if (event.attempt().has_rank()) subject.rank = event.attempt().rank();
  const Severity severity =
      event.has_warning() || event.has_divergence() ? Severity::kWarning : Severity::kInfo;
  LogLine(severity, HistoryLine(event), subject);
  if (!event.has_sample())
    logs_.Append(
        job_id,
        LogText(severity, event.has_warning() ? event.warning().message() : EventText(event), {}));
}

}  // namespace halfstep::coordinator
