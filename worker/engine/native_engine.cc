#include "worker/engine/native_engine.h"

#include <absl/time/clock.h>

#include <cmath>
#include <cstdlib>
#include <utility>

#include "common/text.h"

namespace halfstep {
namespace {

// An attempt as far as one rank can tell.
v1::AttemptEvent OwnViewOfAttempt(const worker::v1::TrainTask& task,
                                  const worker::v1::Report& report) {
  const worker::v1::Scores& scores = report.trained().scores();
  v1::AttemptEvent attempt;
  attempt.set_step(task.step());
  attempt.set_loss_scale(task.loss_scale());
  attempt.set_loss(scores.loss_sum() / scores.weight());
  attempt.set_tokens(std::llround(scores.weight()));
  attempt.set_processed_tokens(scores.processed_tokens());
  attempt.set_grad_norm(report.trained().grad_norm());
  attempt.set_seconds(report.busy_seconds());
  return attempt;
}

void SetError(const Status& status, worker::v1::Report& report) {
  LogLine(Severity::kWarning, Message(status));
  report.mutable_error()->set_code(static_cast<int32_t>(status.code()));
  report.mutable_error()->set_unsupported(IsUnsupported(status));
  report.mutable_error()->set_message(Abridge(Printable(Message(status)), 1500));
}

}  // namespace

NativeEngine::NativeEngine(Device& device, std::string name, prometheus::Registry& registry,
                           Prober prober)
    : name_(std::move(name)),
      prober_(std::move(prober)),
      registry_(registry),
      series_(registry, {{"worker", name_}}),
      memory_(series_.AddGauge("halfstep_worker_memory_bytes",
                               "The device memory that is held for tensors.")),
      device_(device) {
  memory_.Set(0);
  if (const int64_t bytes = device.traits().memory_bytes; bytes > 0)
    series_.AddGauge("halfstep_worker_memory_limit_bytes", "The GPU's memory.")
        .Set(static_cast<double>(bytes));
  SetLogSubject({.worker = name_});
}

void NativeEngine::Run(Task task) {
  device_thread_.Post([this, task = std::move(task)] { RunNow(task); });
}

void NativeEngine::Settle(const worker::v1::Decision& decision) {
  device_thread_.Post([this, decision] { SettleNow(decision); });
}

void NativeEngine::Drop() {
  device_thread_.Post([this] { DropNow(); });
}

Engine::Activity NativeEngine::activity() const {
  return {device_.activity() + written_blocks_ + loading_->activity(), loading_->note()};
}

bool NativeEngine::AwaitIdle(absl::Duration timeout) {
  const auto idle = std::make_shared<std::promise<void>>();
  device_thread_.Post([idle] { idle->set_value(); });
  return idle->get_future().wait_for(absl::ToChronoMilliseconds(timeout)) ==
         std::future_status::ready;
}

void NativeEngine::SettleNow(const worker::v1::Decision& decision) {
  const absl::Time start = absl::Now();
  v1::AttemptEvent& attempt = metrics_->attempt;
  attempt.set_verdict(decision.verdict());
  attempt.set_lr(decision.lr());
  attempt.set_barrier_seconds(absl::ToDoubleSeconds(start - reported_));
  attempt.set_seconds(attempt.seconds() + attempt.barrier_seconds());
  metrics_->attempts.Observe(attempt);
  if (decision.verdict() == v1::VERDICT_APPLY) replica_->Apply(decision);
  settle_time_ = absl::Now() - start;
}

Status NativeEngine::Perform(const Task& task, worker::v1::Report& report) {
  const worker::v1::Plan& plan = task.plan;
  if (plan.has_form()) return Form(task, *report.mutable_formed());
  if (plan.has_probe()) {
    DropNow();
    return prober_(device_, task, *report.mutable_probed());
  }
  if (replica_ == nullptr) return absl::InternalError("a task came before its job was loaded");
  // One copy at a time, should the disk be slower than the coordinator's patience.
  if (plan.has_snapshot()) writer_thread_.Call([] {});
  return replica_->Run(plan, report);
}

void NativeEngine::RunNow(const Task& task) {
  const worker::v1::Plan& plan = task.plan;
  const absl::Time start = absl::Now();
  worker::v1::Report report;
  *report.mutable_task() = plan.id();
  if (plan.has_train()) {
    subject_.step = plan.train().step();
    SetLogSubject(subject_);
  }
  Status status = Perform(task, report);
  // Also after a failure to save, which a corrupt replica may be the cause of.
  const bool has_state = replica_ != nullptr && (status.ok() || !plan.has_form());
  if (has_state) status.Update(replica_->ReportChecks(plan, report));
  if (has_state && plan.wants_digest()) {
    const StatusOr<uint64_t> digest = replica_->Digest();
    if (digest.ok()) report.set_digest(*digest);
    status.Update(digest.status());
  }
  if (const Status health = device_.backend().Health(); !health.ok()) {
    // With no report, the job goes on without this worker instead of failing with it.
    Log(Severity::kError,
        "stopping, because the device failed in a way that only a new process cures: {}",
        Message(health));
    std::_Exit(1);
  }
  if (!status.ok()) SetError(status, report);
  if (plan.has_form()) report.set_fewest_shards(fewest_shards_);
  ReportSlowPaths(report);
  memory_.Set(static_cast<double>(device_.held_bytes()));
  reported_ = absl::Now();
  report.set_busy_seconds(
      absl::ToDoubleSeconds(reported_ - start + std::exchange(settle_time_, {})));
  if (report.has_trained()) metrics_->attempt = OwnViewOfAttempt(plan.train(), report);
  task.on_finished(std::move(report));
  if (plan.has_snapshot() && replica_ != nullptr) WriteInBackground(task);
}

void NativeEngine::ReportSlowPaths(worker::v1::Report& report) {
  for (const std::string& what : device_.backend().TakeSlowPaths()) {
    if (logged_slow_paths_.insert(what).second) LogLine(Severity::kWarning, what);
    report.has_probed() ? report.mutable_probed()->add_slow_paths(what)
                        : report.add_slow_paths(what);
  }
}

void NativeEngine::WriteInBackground(const Task& task) {
  std::shared_ptr<const CheckpointShare> snapshot = replica_->TakeSnapshot();
  if (snapshot == nullptr) return;
  writer_thread_.Post(
      [this, plan = task.plan, on_written = task.on_written, snapshot = std::move(snapshot)] {
        worker::v1::Report report;
        *report.mutable_task() = plan.id();
        const StatusOr<std::vector<store::v1::Shard>> shards =
            snapshot->Write(plan.snapshot().staging(), written_blocks_);
        if (shards.ok()) {
          report.mutable_saved()->mutable_shards()->Add(shards->begin(), shards->end());
        } else {
          SetError(shards.status(), report);
        }
        on_written(std::move(report));
      });
}

Status NativeEngine::Form(const Task& task, worker::v1::Formed& result) {
  const worker::v1::TaskId& id = task.plan.id();
  const worker::v1::FormTask& form = task.plan.form();
  if (!form.keep_replica()) DropNow();
  subject_ = {id.job_id(), form.rank(), subject_.step, name_};
  SetLogSubject(subject_);
  Log(Severity::kInfo, "forming generation {}, of {}", id.generation(),
      Count(form.size(), "worker"));
  if (!form.keep_replica()) {
    HS_ASSIGN_OR_RETURN(replica_, Replica::Create(device_, form, fewest_shards_, loading_));
    metrics_.emplace(registry_, id.job_id(), form.spec().name());
  }
  if (replica_ == nullptr)
    return absl::InternalError("it was told to keep a replica that it does not have");
  return replica_->Join(form, task.rendezvous, task.host, result);
}

void NativeEngine::DropNow() {
  replica_.reset();
  fewest_shards_ = 0;
  metrics_.reset();
  logged_slow_paths_.clear();
  device_.Reset();
  memory_.Set(static_cast<double>(device_.held_bytes()));
  SetLogSubject(subject_ = {.worker = name_});
}

}  // namespace halfstep
