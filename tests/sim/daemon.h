#pragma once

#include <optional>

#include "coordinator/cluster/cluster.h"
#include "tests/coordinator/memory_store.h"
#include "tests/sim/stream.h"

namespace halfstep::sim {

// The coordinator: the real core, in a shell that can die between any two effects.
class Daemon {
 public:
  using Event = std::function<void(coordinator::Cluster&, coordinator::Context&)>;

  explicit Daemon(World& world) : world_(world) { Start(); }

  // Null while it is down.
  const coordinator::Cluster* cluster() const { return cluster_ ? &*cluster_ : nullptr; }
  const coordinator::MemoryStore& store() const { return store_; }

  // Whether it lived to carry out all of the event's effects.
  bool Handle(const Event& event);
  // It listens on the way up; the caller is to listen on the way down. `replica` is for the
  // referee, and gives what the worker has of a job.
  using Replica = std::function<std::optional<Referee::Replica>(const std::string& job)>;
  std::optional<Stream> Accept(const worker::v1::Hello& hello, Replica replica);
  // It dies within its next few effects. With its machine, it also loses unsynced writes.
  void Doom(bool with_machine, absl::Duration downtime);

 private:
  struct Fate {
    int64_t effects_left = 0;
    bool with_machine = false;
    absl::Duration downtime;
  };

  void Start();
  void Die();
  void Tick();
  void Act(const coordinator::Effect& effect);
  void Flush();
  // Shows the referee each job that these effects stop.
  void WatchStops(const std::vector<coordinator::Effect>& effects);
  // Runs it later unless this process has died by then.
  void Later(absl::Time time, std::function<void()> work);
  void OnDisk(std::function<Event()> work);
  void OnMessage(coordinator::WorkerId id, worker::v1::ConnectRequest message);

  World& world_;
  coordinator::MemoryStore store_;
  std::optional<coordinator::Cluster> cluster_;
  coordinator::Batch batch_;
  std::map<coordinator::WorkerId, Stream> streams_;
  std::map<coordinator::WorkerId, worker::v1::TaskId> last_tasks_;
  std::map<coordinator::WorkerId, Replica> replicas_;
  // Those that have been told to drop their replica since their last task, and may not have heard.
  std::set<coordinator::WorkerId> released_;
  coordinator::WorkerId last_id_ = 0;
  absl::Time disk_free_;
  std::optional<Fate> fate_;
  int life_ = 0;
};

}  // namespace halfstep::sim
