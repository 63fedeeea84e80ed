#include "worker/agent/agent.h"

#include <algorithm>
#include <utility>

#include "common/overloaded.h"
#include "common/text.h"

namespace halfstep {

worker::v1::Hello Agent::Introduce(worker::v1::Hello hello) {
  const std::lock_guard lock(mutex_);
  if (std::optional<worker::v1::RejoinInfo> kept = session_.rejoin_info())
    *hello.mutable_rejoin_info() = *std::move(kept);
  return hello;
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

absl::Duration Agent::Beat() {
  const std::lock_guard lock(mutex_);
  const Engine::Activity activity = engine_.activity();
  worker::v1::ConnectRequest message;
  worker::v1::Heartbeat& heartbeat = *message.mutable_heartbeat();
  heartbeat.set_activity(activity.count);
  heartbeat.set_note(Abridge(Printable(activity.note), 200));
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

void Agent::CarryOut(std::vector<protocol::Effect> effects) {
  const auto reply = [&](protocol::Reply& effect) {
    worker::v1::ConnectRequest message;
    *message.mutable_report() = std::move(effect.report);
    send_(message);
  };
  const auto drop = [&](protocol::Drop& /*effect*/) {
    if (rendezvous_) rendezvous_->Cancel();
    engine_.Drop();
  };
  for (protocol::Effect& effect : effects) {
    std::visit(Overloaded{[&](protocol::Settle& settle) { engine_.Settle(settle.decision); },
                          [&](protocol::Run& run) { StartTask(std::move(run.plan)); },
                          [&](protocol::Leave& /*leave*/) { rendezvous_->Cancel(); }, reply, drop},
               effect);
  }
}

void Agent::StartTask(worker::v1::Plan plan) {
  if (plan.has_form() || plan.has_probe()) BeginRendezvous(plan.id());
  Engine::Task task{.rendezvous = rendezvous_, .host = host_};
  task.wanted = [this, connection = connection_, id = plan.id()] {
    const std::lock_guard lock(mutex_);
    return connection == connection_ && session_.IsRunning(id);
  };
  task.on_finished = [this, connection = connection_](worker::v1::Report report) {
    const std::lock_guard lock(mutex_);
    if (connection == connection_) CarryOut(session_.OnFinished(std::move(report)));
  };
  task.on_written = [this, connection = connection_](worker::v1::Report report) {
    worker::v1::ConnectRequest message;
    *message.mutable_written() = std::move(report);
    const std::lock_guard lock(mutex_);
    if (connection == connection_) send_(message);
  };
  task.plan = std::move(plan);
  engine_.Run(std::move(task));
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

}  // namespace halfstep
