#include "tests/sim/daemon.h"

#include "common/overloaded.h"
#include "common/spec/words.h"

namespace halfstep::sim {

using coordinator::Cluster;
using coordinator::Context;
using coordinator::WorkerId;

void Daemon::Start() {
  world_.Trace([] { return "the coordinator starts"; });
  Context first{world_.now()};
  cluster_.emplace(first, Sandbox{"/volume"}, store_.Load());
  Handle([&](Cluster& /*cluster*/, Context& context) { context = std::move(first); });
  Tick();
}

void Daemon::Tick() {
  Later(world_.now() + absl::Milliseconds(500), [this] {
    Tick();
    if (world_.bug == Bug::kNeverTimesOut) return;
    Handle([](Cluster& cluster, Context& context) { cluster.OnTick(context); });
  });
}

void Daemon::Later(absl::Time time, std::function<void()> work) {
  world_.At(time, [this, life = life_, work = std::move(work)] {
    if (life == life_) work();
  });
}

void Daemon::Doom(bool with_machine, absl::Duration downtime) {
  if (!cluster_ || fate_) return;
  fate_ = {world_.Below(12), with_machine, downtime};
  Later(world_.now() + absl::Seconds(1), [this] { Die(); });
}

void Daemon::Die() {
  const Fate fate = *std::exchange(fate_, std::nullopt);
  world_.Trace([&] {
    return fate.with_machine ? "the coordinator's machine dies" : "the coordinator dies";
  });
  ++life_;
  cluster_.reset();
  batch_ = {};
  if (fate.with_machine) store_.Lose(world_.Below(static_cast<int64_t>(store_.unsynced()) + 1));
  for (const auto& [id, stream] : std::exchange(streams_, {})) {
    stream.up->Abandon();
    world_.After(world_.Latency(), [down = stream.down] { down->End(absl::UnavailableError("")); });
  }
  world_.After(fate.downtime, [this] { Start(); });
}

std::optional<Stream> Daemon::Accept(const worker::v1::Hello& hello, Replica replica) {
  if (!cluster_) return std::nullopt;
  const WorkerId id = ++last_id_;
  replicas_[id] = std::move(replica);
  Stream stream = streams_[id] = {std::make_shared<Pipe<worker::v1::ConnectRequest>>(world_),
                                  std::make_shared<Pipe<worker::v1::ConnectResponse>>(world_)};
  world_.Trace([&] { return fmt::format("#{} is {}", id, hello.worker().name()); });
  stream.up->on_message = [this, id,
                           greeted = false](const worker::v1::ConnectRequest& message) mutable {
    if (std::exchange(greeted, true)) return OnMessage(id, message);
    world_.Trace([&] { return fmt::format("#{} > {}", id, message.ShortDebugString()); });
    Handle([&](Cluster& cluster, Context& context) {
      Referee::Require(cluster.OnWorkerJoined(context, id, message.hello(), "").ok(),
                       "a worker was refused");
    });
  };
  stream.up->on_end = [this, id](const Status& /*why*/) {
    streams_.erase(id);
    Handle([&](Cluster& cluster, Context& context) { cluster.OnWorkerLost(context, id); });
  };
  worker::v1::ConnectRequest first;
  *first.mutable_hello() = hello;
  stream.up->Send(first);
  return stream;
}

void Daemon::OnMessage(WorkerId id, worker::v1::ConnectRequest message) {
  if (!message.has_heartbeat())
    world_.Trace([&] { return fmt::format("#{} > {}", id, message.ShortDebugString()); });
  if (world_.bug == Bug::kAcceptsStaleReports && message.report().has_trained())
    *message.mutable_report()->mutable_task() = last_tasks_[id];
  if (world_.bug == Bug::kIgnoresDigests && message.has_report()) {
    message.mutable_report()->set_digest(0);
    message.mutable_report()->clear_update_checksum();
  }
  if (world_.bug == Bug::kHidesOwnNorms && message.report().has_trained())
    message.mutable_report()->mutable_trained()->clear_own_norm();
  if (world_.bug == Bug::kHidesTimings && message.report().has_trained())
    message.mutable_report()->mutable_trained()->clear_timings();
  Handle([&](Cluster& cluster, Context& context) {
    cluster.OnWorkerMessage(context, id, std::move(message));
  });
}

bool Daemon::Handle(const Event& event) {
  if (!cluster_) return false;
  Context context{world_.now()};
  event(*cluster_, context);
  const Status sound = cluster_->CheckInvariants();
  Referee::Require(sound.ok(), "{}", Message(sound));
  WatchStops(context.effects);
  for (coordinator::Effect& effect : context.effects) {
    if (fate_ && fate_->effects_left-- <= 0) {
      Die();
      return false;
    }
    if (const auto* append = std::get_if<coordinator::AppendEvent>(&effect))
      world_.Trace(
          [&] { return fmt::format("{}: {}", append->job_id, append->event.ShortDebugString()); });
    if (batch_.Take(effect)) continue;
    if (batch_.durable()) Flush();
    Act(effect);
  }
  Flush();
  return true;
}

void Daemon::WatchStops(const std::vector<coordinator::Effect>& effects) {
  for (const coordinator::Effect& effect : effects) {
    const auto* append = std::get_if<coordinator::AppendEvent>(&effect);
    if (append == nullptr) continue;
    if (append->event.spike_outcome().has_checkpoint())
      world_.referee.OnDiverged(append->job_id, append->event.spike_outcome().step());
    if (!HasStopped(append->event.state().state())) continue;
    std::vector<Referee::Replica> released;
    for (const coordinator::Effect& other : effects) {
      const auto* send = std::get_if<coordinator::Send>(&other);
      if (send == nullptr || send->message.directive().release() != append->job_id) continue;
      for (const WorkerId id : send->to) {
        if (released_.contains(id)) continue;
        if (const auto replica = replicas_.at(id)(append->job_id)) released.push_back(*replica);
      }
    }
    world_.referee.OnStopped(append->job_id, released);
  }
}

void Daemon::Flush() {
  const bool sync = batch_.durable() && world_.bug != Bug::kAnnouncesBeforeSync;
  store_.Write(std::exchange(batch_, {}), sync);
}

// One thing at a time, in order.
void Daemon::OnDisk(std::function<Event()> work) {
  disk_free_ = std::max(disk_free_, world_.now()) + world_.Latency() * 4;
  Later(disk_free_, [this, work = std::move(work)] {
    Later(world_.now(), [this, answer = work()] { Handle(answer); });
    if (fate_ && fate_->effects_left-- <= 0) Die();
  });
}

void Daemon::Act(const coordinator::Effect& effect) {
  const auto send = [&](const coordinator::Send& order) {
    world_.Trace([&] {
      return fmt::format("#{} < {}", fmt::join(order.to, ","), order.message.ShortDebugString());
    });
    world_.referee.OnSent(order.message.directive());
    const worker::v1::FormTask& form = order.message.directive().plan().form();
    Referee::Require(!form.has_checkpoint() || world_.volume.Find(form.checkpoint()) != nullptr,
                     "a checkpoint does not load");
    for (const WorkerId id : order.to) {
      if (streams_.contains(id)) streams_[id].down->Send(order.message);
      if (order.message.directive().has_plan()) released_.erase(id);
      if (!order.message.directive().release().empty()) released_.insert(id);
      last_tasks_[id] = order.message.directive().plan().id();
    }
  };
  const auto dismiss = [&](const coordinator::Dismiss& order) {
    if (const auto stream = streams_.extract(order.worker)) stream.mapped().down->Close(order.why);
  };
  const auto open = [&](const coordinator::OpenFolder& order) {
    OnDisk([this, order]() -> Event {
      return [id = order.job_id, contents = world_.volume.Open(order)](Cluster& cluster,
                                                                       Context& context) {
        cluster.OnFolderOpened(context, id, contents);
      };
    });
  };
  const auto commit = [&](coordinator::Commit order) {
    if (world_.bug == Bug::kSavesNoSpikeState && order.manifest)
      order.manifest->mutable_state()->clear_spikes();
    OnDisk([this, order]() -> Event {
      const Status status = world_.volume.Commit(order);
      if (status.ok())
        world_.referee.OnCommitted(order.job_id, *world_.volume.Find(order.destination));
      return [id = order.job_id, status](Cluster& cluster, Context& context) {
        cluster.OnCommitted(context, id, status);
      };
    });
  };
  const auto retire = [&](const coordinator::Retire& order) {
    OnDisk([this, order]() -> Event {
      // A job's folder has its id for a name.
      if (const Volume::Folder* folder = world_.volume.Find(order.from))
        world_.referee.OnRetired(order.from.parent_path().parent_path().filename(), *folder);
      world_.volume.Remove(order.from);
      return [](Cluster& /*cluster*/, Context& /*context*/) {};
    });
  };
  std::visit(Overloaded{send, dismiss, open, commit, retire, [](const auto& /*write*/) {}}, effect);
}

}  // namespace halfstep::sim
