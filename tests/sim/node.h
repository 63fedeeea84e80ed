#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "tests/sim/daemon.h"
#include "worker/agent/session.h"

namespace halfstep::sim {

// What the ranks have put into each collective, by job, generation, task and rank.
using Collectives = std::map<std::tuple<std::string, int64_t, int64_t>,
                             std::map<int, std::pair<Weights, Gradient>>>;

// One worker process: the real Session, in a shell with a device that takes time.
class Node {
 public:
  Node(World& world, Daemon& daemon, Collectives& collectives, const std::string& name);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  bool alive() const { return alive_; }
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
  // Its next attempt or validation finds that the data has changed, which ends the job.
  void SpoilData() { data_spoilt_ = true; }

 private:
  struct Work {
    protocol::Effect effect;
    int connection = 0;
    int rendezvous = 0;
    absl::Duration waited;
  };

  // Runs it later unless the process has died, and not while it is frozen.
  void Later(absl::Duration delay, std::function<void()> work);
  // Likewise at once, and in order.
  void Receive(std::function<void()> work);
  void Connect();
  void OnEnd(const Status& why);
  void OnDirective(const worker::v1::Directive& directive);
  void Beat();
  void Send(const worker::v1::ConnectRequest& message) const;
  void CarryOut(std::vector<protocol::Effect> effects);

  void Pump();
  void Settle(const worker::v1::Decision& decision);
  // None while it waits for its peers.
  std::optional<Status> Run(Work& work, worker::v1::Report& report);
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
  protocol::Session session_;
  std::optional<Stream> stream_;
  std::deque<std::function<void()>> inbox_;
  bool alive_ = true;
  bool draining_ = false;
  bool data_spoilt_ = false;
  absl::Time thaw_;
  absl::Time reachable_;
  int connection_ = 0;
  int rendezvous_ = 0;

  std::deque<Work> device_;
  absl::Time device_ready_;
  int64_t activity_ = 0;
  std::string job_;
  worker::v1::FormTask form_;
  ParallelRank role_;
  std::optional<Weights> weights_;
  Gradient gradient_;
  std::optional<uint64_t> update_checksum_;
};

}  // namespace halfstep::sim
