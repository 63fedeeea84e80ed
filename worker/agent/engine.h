#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "halfstep/worker/v1/messages.pb.h"
#include "worker/collectives/rendezvous.h"

namespace halfstep {

// What trains on a worker. The Agent speaks the protocol, and hands the engine only what must
// really be done: no task twice, and no decision but the one on the gradient that the engine holds.
//
// The calls only queue their work, and must return at once, since the Agent's lock is held. The
// engine does that work in the order of the calls. It calls a task's callbacks later, from any
// thread, and never from within one of these calls. docs/worker-protocol.md says what each task
// must do.
class Engine {
 public:
  // A plan, with what the engine needs to carry it out and to answer.
  struct Task {
    worker::v1::Plan plan;
    // Where the generation's members find each other. It is cancelled when the generation ends, and
    // every wait for a peer must then end too.
    std::shared_ptr<Rendezvous> rendezvous;
    std::string host;  // The address at which peers reach this worker.
    // Whether anyone still waits for the task. A long one may ask, and stop early.
    std::function<bool()> wanted;
    // Takes the task's report. Call it exactly once.
    std::function<void(worker::v1::Report)> on_finished;
    // After a snapshot that was reported as pending: takes the report on writing its files.
    std::function<void(worker::v1::Report)> on_written;
  };

  // Signs of life, for a heartbeat.
  struct Activity {
    int64_t count = 0;  // Changes for as long as the engine gets on with its work.
    std::string note;   // For people: how far it is with loading a job.
  };

  virtual ~Engine() = default;

  // Queues a task.
  virtual void Run(Task task) = 0;
  // Queues the decision on the last attempt: to apply its gradient, or to discard it.
  virtual void Settle(const worker::v1::Decision& decision) = 0;
  // Queues the freeing of the replica, and of all else that belongs to its job.
  virtual void Drop() = 0;
  // May be called at any time, also in the middle of a task.
  virtual Activity activity() const = 0;
};

}  // namespace halfstep
