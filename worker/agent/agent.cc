#include "worker/agent/agent.h"

#include <absl/time/clock.h>

#include <algorithm>
#include <cstdlib>

#include "common/overloaded.h"
#include "common/process/log.h"
#include "common/text.h"
#include "worker/tools/doctor.h"
#include "worker/tools/probe.h"

namespace halfstep {
namespace {

// An attempt as far as one rank can tell.
v1::AttemptEvent Describe(const worker::v1::TrainTask& task, const worker::v1::Report& report) {
  const worker::v1::Scores& scores = report.trained().scores();
  v1::AttemptEvent attempt;
  attempt.set_step(task.step());
  attempt.set_loss_scale(task.loss_scale());
  attempt.set_loss(scores.loss_sum() / static_cast<double>(scores.tokens()));
  attempt.set_tokens(scores.tokens());
  attempt.set_grad_norm(report.trained().grad_norm());
  attempt.set_seconds(report.busy_seconds());
  return attempt;
}

void SetError(const Status& status, worker::v1::Report& report) {
  LogLine(Severity::kWarning, Message(status));
  report.mutable_error()->set_code(static_cast<int32_t>(status.code()));
  report.mutable_error()->set_message(Abridge(Printable(Message(status)), 1500));
}

}  // namespace

Agent::Agent(Device& device, std::string name, std::string advertised_host,
             prometheus::Registry& registry, Sender send)
    : name_(std::move(name)),
      advertised_host_(std::move(advertised_host)),
      send_(std::move(send)),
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

void Agent::OnMessage(const worker::v1::ConnectResponse& message) {
  const std::lock_guard lock(mutex_);
  if (message.has_welcome()) {
    host_ = advertised_host_.empty() ? message.welcome().observed_host() : advertised_host_;
    heartbeat_interval_ = std::clamp(absl::Seconds(message.welcome().heartbeat_seconds()),
                                     absl::Milliseconds(10), absl::Seconds(1));
  } else if (message.has_directive()) {
    CarryOut(session_.OnDirective(message.directive()));
  } else if (message.has_rendezvous() && session_.Wants(message.rendezvous())) {
    rendezvous_->Deliver(message.rendezvous().key(), message.rendezvous().value());
  }
}

void Agent::OnDisconnected() {
  const std::lock_guard lock(mutex_);
  ++connection_;
  CarryOut(session_.OnDisconnected());
}

worker::v1::Hello Agent::Introduce(worker::v1::Hello hello) {
  const std::lock_guard lock(mutex_);
  if (std::optional<worker::v1::RejoinInfo> rejoin_info = session_.rejoin_info())
    *hello.mutable_rejoin_info() = *std::move(rejoin_info);
  return hello;
}

absl::Duration Agent::Beat() {
  const std::lock_guard lock(mutex_);
  worker::v1::ConnectRequest message;
  worker::v1::Heartbeat& heartbeat = *message.mutable_heartbeat();
  heartbeat.set_activity(device_.activity() + written_blocks_ + loading_->activity());
  heartbeat.set_note(Abridge(Printable(loading_->note()), 200));
  heartbeat.set_waiting(rendezvous_ && rendezvous_->waiting() && !rendezvous_->cancelled());
  heartbeat.set_draining(draining_);
  send_(message);
  return heartbeat_interval_;
}

bool Agent::Drain() {
  const std::lock_guard lock(mutex_);
  draining_ = true;
  return session_.is_member();
}

bool Agent::AwaitIdle(absl::Duration timeout) {
  const auto idle = std::make_shared<std::promise<void>>();
  device_thread_.Post([idle] { idle->set_value(); });
  return idle->get_future().wait_for(absl::ToChronoMilliseconds(timeout)) ==
         std::future_status::ready;
}

void Agent::CarryOut(std::vector<protocol::Effect> effects) {
  for (protocol::Effect& effect : effects) {
    std::visit(
        Overloaded{[&](protocol::Settle& settle) {
                     device_thread_.Post(
                         [this, decision = std::move(settle.decision)] { Settle(decision); });
                   },
                   [&](protocol::Run& run) {
                     if (run.plan.has_form() || run.plan.has_probe())
                       BeginRendezvous(run.plan.id());
                     device_thread_.Post(
                         [this, plan = std::move(run.plan), rendezvous = rendezvous_, host = host_,
                          connection = connection_] { Run(plan, rendezvous, host, connection); });
                   },
                   [&](protocol::Reply& reply) {
                     worker::v1::ConnectRequest message;
                     *message.mutable_report() = std::move(reply.report);
                     send_(message);
                   },
                   [&](protocol::Leave& /*leave*/) { rendezvous_->Cancel(); },
                   [&](protocol::Drop& /*drop*/) {
                     if (rendezvous_) rendezvous_->Cancel();
                     device_thread_.Post([this] { Drop(); });
                   }},
        effect);
  }
}

void Agent::BeginRendezvous(const worker::v1::TaskId& task) {
  if (rendezvous_) rendezvous_->Cancel();
  rendezvous_ =
      std::make_shared<Rendezvous>([this, task](const std::string& key, const std::string& value) {
        worker::v1::ConnectRequest message;
        worker::v1::RendezvousEntry& entry = *message.mutable_rendezvous();
        entry.set_job_id(task.job_id());
        entry.set_generation(task.generation());
        entry.set_key(key);
        entry.set_value(value);
        send_(message);
      });
}

void Agent::Settle(const worker::v1::Decision& decision) {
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

void Agent::Run(const worker::v1::Plan& plan, const std::shared_ptr<Rendezvous>& rendezvous,
                const std::string& host, uint64_t connection) {
  const absl::Time start = absl::Now();
  worker::v1::Report report;
  *report.mutable_task() = plan.id();
  if (plan.has_train()) {
    subject_.step = plan.train().step();
    SetLogSubject(subject_);
  }
  Status status = absl::InternalError("a task came before its job was loaded");
  if (plan.has_form()) {
    status = Form(plan, rendezvous, host, *report.mutable_formed());
  } else if (plan.has_probe()) {
    Drop();
    const auto wanted = [&] {
      const std::lock_guard lock(mutex_);
      return connection == connection_ && session_.IsRunning(plan.id());
    };
    status = plan.probe().probe().has_doctor()
                 ? RunCheckup(device_, plan.probe(), rendezvous, host,
                              *report.mutable_probed()->mutable_checkup())
                 : RunProbe(device_, plan.probe(), wanted, *report.mutable_probed());
  } else if (replica_ != nullptr) {
    // One copy at a time, should the disk be slower than the coordinator's patience.
    if (plan.has_snapshot()) writer_thread_.Call([] {});
    status = replica_->Run(plan, report);
  }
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
  ReportSlowPaths(report);
  memory_.Set(static_cast<double>(device_.held_bytes()));
  reported_ = absl::Now();
  report.set_busy_seconds(
      absl::ToDoubleSeconds(reported_ - start + std::exchange(settle_time_, {})));
  if (report.has_trained()) metrics_->attempt = Describe(plan.train(), report);

  const std::lock_guard lock(mutex_);
  if (connection == connection_) CarryOut(session_.OnFinished(std::move(report)));
  if (plan.has_snapshot() && replica_ != nullptr) WriteInBackground(plan, connection);
}

void Agent::ReportSlowPaths(worker::v1::Report& report) {
  for (const std::string& what : device_.backend().TakeSlowPaths()) {
    if (logged_slow_paths_.insert(what).second) LogLine(Severity::kWarning, what);
    report.has_probed() ? report.mutable_probed()->add_slow_paths(what)
                        : report.add_slow_paths(what);
  }
}

void Agent::WriteInBackground(const worker::v1::Plan& plan, uint64_t connection) {
  std::shared_ptr<const CheckpointShare> snapshot = replica_->TakeSnapshot();
  if (snapshot == nullptr) return;
  writer_thread_.Post([this, plan, connection, snapshot = std::move(snapshot)] {
    worker::v1::ConnectRequest message;
    worker::v1::Report& report = *message.mutable_written();
    *report.mutable_task() = plan.id();
    const StatusOr<std::vector<store::v1::Shard>> shards =
        snapshot->Write(plan.snapshot().staging(), written_blocks_);
    if (shards.ok()) {
      report.mutable_saved()->mutable_shards()->Add(shards->begin(), shards->end());
    } else {
      SetError(shards.status(), report);
    }
    const std::lock_guard lock(mutex_);
    if (connection == connection_) send_(message);
  });
}

Status Agent::Form(const worker::v1::Plan& plan, const std::shared_ptr<Rendezvous>& rendezvous,
                   const std::string& host, worker::v1::Formed& result) {
  const worker::v1::FormTask& form = plan.form();
  if (!form.keep_replica()) Drop();
  subject_ = {plan.id().job_id(), form.rank(), subject_.step, name_};
  SetLogSubject(subject_);
  Log(Severity::kInfo, "forming generation {}, of {}", plan.id().generation(),
      Count(form.size(), "worker"));
  if (!form.keep_replica()) {
    HS_ASSIGN_OR_RETURN(replica_, Replica::Create(device_, form, loading_));
    metrics_.emplace(registry_, plan.id().job_id(), form.spec().name());
  }
  if (replica_ == nullptr)
    return absl::InternalError("it was told to keep a replica that it does not have");
  return replica_->Join(form, rendezvous, host, result);
}

void Agent::Drop() {
  replica_.reset();
  metrics_.reset();
  logged_slow_paths_.clear();
  device_.Reset();
  memory_.Set(static_cast<double>(device_.held_bytes()));
  SetLogSubject(subject_ = {.worker = name_});
}

}  // namespace halfstep
