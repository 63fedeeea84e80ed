#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "tests/sim/daemon.h"
#include "worker/agent/agent.h"

namespace halfstep::sim {

// What the ranks have put into each collective, by job, generation, task and rank.
using Collectives = std::map<std::tuple<std::string, int64_t, int64_t>,
                             std::map<int, std::pair<Weights, Gradient>>>;

// One worker process: the real Agent, with an engine whose device takes virtual time.
class Node final : Engine {
 public:
  Node(World& world, Daemon& daemon, Collectives& collectives, const std::string& name);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  bool alive() const { return alive_; }
  // Whether it is frozen, or was so lately that the coordinator may yet drop it.
  bool frozen() const { return world_.now() < thaw_ + absl::Seconds(1); }
  const std::string& name() const { return hello_.worker().name(); }

  void Kill();
  void Drain() { draining_ = true; }
  void Freeze(absl::Duration time) { thaw_ = std::max(thaw_, world_.now() + time); }
  // Its device does nothing, though its heartbeats go on.
  void Hang(absl::Duration time) { device_ready_ = world_.now() + time; }
  // Both ends hear of it, if not at the same moment.
  void BreakStream();
  // Neither does, until a timeout.
  void Partition(absl::Duration time);
  void Corrupt();
  // The next gradient of its own that has peers to be compared with is ten times too large.
  void Miscalculate() { miscalculates_ = true; }
  // Its next attempt or validation finds that the data has changed, which ends the job.
  void SpoilData() { data_spoilt_ = true; }

 private:
  // A task, a decision, or with neither, the dropping of the replica.
  struct Work {
    std::optional<Task> task;
    std::optional<worker::v1::Decision> decision;
    absl::Duration waited;
    std::optional<Gradient> own;    // Of an attempt, once it has been computed.
    std::shared_ptr<void> waiting;  // Tells the task's rendezvous that it waits for peers.
  };

  void Run(Task task) override { Enqueue({.task = std::move(task)}); }
  void Settle(const worker::v1::Decision& decision) override { Enqueue({.decision = decision}); }
  void Drop() override { Enqueue({}); }
  Activity activity() const override { return {activity_}; }

  // Runs it later unless the process has died, and not while it is frozen.
  void Later(absl::Duration delay, std::function<void()> work);
  // As Later, but at once and in order.
  void Receive(std::function<void()> work);
  void Connect();
  void OnEnd(const Status& why);
  void OnMessage(const worker::v1::ConnectResponse& message);
  void Beat();
  void Send(const worker::v1::ConnectRequest& message);
  void Enqueue(Work work);

  void Pump();
  void Update(const worker::v1::Decision& decision);
  // None while it waits for its peers.
  std::optional<Status> Perform(Work& work, worker::v1::Report& report);
  std::optional<Status> Form(Work& work, worker::v1::Report& report);
  std::optional<Status> Train(Work& work, worker::v1::Report& report);
  std::optional<Status> Meet(Work& work, const Gradient& own);
  Weights Initial(Part part) const;
  Status Export(const worker::v1::SaveTask& task);
  Status Snapshot(const Work& work, worker::v1::Report& report);

  World& world_;
  Daemon& daemon_;
  Collectives& collectives_;
  worker::v1::Hello hello_;
  std::optional<Stream> stream_;
  std::deque<std::function<void()>> inbox_;
  bool alive_ = true;
  bool draining_ = false;
  bool data_spoilt_ = false;
  bool miscalculates_ = false;
  absl::Time thaw_;
  absl::Time reachable_;
  int64_t answers_ = 0;  // How often the agent has sent a message or called the engine.

  std::deque<Work> device_;
  absl::Time device_ready_;
  int64_t activity_ = 0;
  std::string job_;
  worker::v1::FormTask form_;
  ParallelRank role_;
  std::optional<Weights> weights_;
  // `weights_` came from a peer, and no task since has shown that the coordinator compared the two.
  bool copy_unverified_ = false;
  Gradient gradient_;
  std::optional<uint64_t> update_checksum_;
  Agent agent_;
};

}  // namespace halfstep::sim
