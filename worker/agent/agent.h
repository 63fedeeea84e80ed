#pragma once

#include <absl/time/time.h>

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "worker/agent/engine.h"
#include "worker/agent/session.h"

namespace halfstep {

// A worker's end of the protocol. It feeds the Session, hands the Session's effects to an Engine,
// relays the rendezvous, and makes the heartbeats. It starts no thread and reads no clock, so the
// simulator runs it as it is. Any thread may call, and none is ever held up by a task.
class Agent {
 public:
  // Sends a message to the coordinator, or drops it if there is no stream. Called from any thread.
  using Sender = std::function<void(const worker::v1::ConnectRequest&)>;

  // `engine` must outlive this, and call no task's callback after it. With `advertised_host` empty,
  // peers use the address that the coordinator sees.
  Agent(Engine& engine, std::string advertised_host, Sender send)
      : engine_(engine), advertised_host_(std::move(advertised_host)), send_(std::move(send)) {}

  // `hello`, with what the worker has kept from an earlier stream.
  worker::v1::Hello Introduce(worker::v1::Hello hello);
  // Takes a message from the coordinator.
  void OnMessage(const worker::v1::ConnectResponse& message);
  // The stream has ended. A good replica is kept, and the end of any task from before is not
  // reported.
  void OnDisconnected();

  // Sends a heartbeat, and returns the time until the next is due.
  absl::Duration Beat();
  // From here on the heartbeats ask to go. Returns whether a job still counts on this worker.
  bool Drain();

 private:
  // These need mutex_ held.
  void CarryOut(std::vector<protocol::Effect> effects);
  void StartTask(worker::v1::Plan plan);
  void BeginRendezvous(const worker::v1::TaskId& task);

  Engine& engine_;
  const std::string advertised_host_;
  const Sender send_;

  std::mutex mutex_;  // Guards the members below.
  protocol::Session session_;
  std::shared_ptr<Rendezvous> rendezvous_;
  std::string host_;
  uint64_t connection_ = 0;  // Counts streams, since a new coordinator may reuse tasks' names.
  absl::Duration heartbeat_interval_ = absl::Seconds(1);
  bool draining_ = false;
};

}  // namespace halfstep
