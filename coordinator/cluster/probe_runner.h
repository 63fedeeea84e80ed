#pragma once

#include <map>
#include <optional>

#include "coordinator/effects.h"

namespace halfstep::coordinator {

// Owns the probes: short trials such as `verify` and `doctor`, which borrow free workers. Nothing
// of them is stored.
//
//   Waiting -> Running -> Ended, or Waiting -> Ended if it is refused
//
// Invariant: a worker is lent to one probe at most, and only while that is running.
class ProbeRunner {
 public:
  // Checks a probe, and resolves its job.
  static StatusOr<v1::Probe> Resolve(v1::Probe probe);

  // Whether a probe has borrowed this worker.
  bool Holds(WorkerId worker) const { return borrowers_.contains(worker); }

  // Adds a probe that waits for workers, and returns its number.
  int64_t Add(worker::v1::ProbeTask task);
  // The numbers of the probes that wait, oldest first.
  std::vector<int64_t> Waiting() const;
  // What the waiting probe `number` asks for.
  const v1::Probe& WaitingProbe(int64_t number) const { return waiting_.at(number).probe(); }
  // Starts a waiting probe on `workers`.
  void Start(Context& context, int64_t number, const std::map<WorkerId, v1::Worker>& workers);
  // Ends a waiting probe with an error.
  void Refuse(int64_t number, const Status& why);
  // Takes a message from a borrowed worker. If that ends its probe, all the probe's workers are
  // free.
  void OnMessage(Context& context, WorkerId worker, const worker::v1::ConnectRequest& message);
  // Ends the probe that has borrowed this worker, if one has.
  void OnWorkerLost(Context& context, WorkerId worker);

  // A probe's result, or none until it has ended.
  std::optional<StatusOr<v1::ProbeResult>> Peek(int64_t number) const;
  // Drops a probe's result, or stops the probe and frees its workers.
  void Forget(Context& context, int64_t number);

 private:
  struct Running {
    worker::v1::TaskId task;
    std::map<WorkerId, v1::Worker> workers;  // By rank.
    std::map<WorkerId, v1::ProbeResult> results;
    bool may_decline = false;  // As in the Probe message.
  };

  void OnReport(Context& context, WorkerId worker, const worker::v1::Report& report);
  void End(Context& context, int64_t number, StatusOr<v1::ProbeResult> result);

  int64_t last_number_ = 0;
  std::map<int64_t, worker::v1::ProbeTask> waiting_;
  std::map<int64_t, Running> running_;
  std::map<WorkerId, int64_t> borrowers_;
  std::map<int64_t, std::optional<StatusOr<v1::ProbeResult>>> results_;
};

}  // namespace halfstep::coordinator
