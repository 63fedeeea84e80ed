#pragma once

#include <map>
#include <optional>

#include "coordinator/effects.h"

namespace halfstep::coordinator {

// The probes that wait for workers, those that run on those that they have borrowed, and those
// whose result has yet to be taken. Nothing of them is stored.
class ProbeRunner {
 public:
  // Checks a probe, and resolves its job.
  static StatusOr<v1::Probe> Resolve(v1::Probe probe);

  bool Holds(WorkerId worker) const { return borrowers_.contains(worker); }

  // Returns its number.
  int64_t Add(worker::v1::ProbeTask task);
  std::vector<int64_t> Waiting() const;
  const v1::Probe& Wish(int64_t number) const { return waiting_.at(number).probe(); }
  // One of these ends a probe's wait.
  void Start(Context& context, int64_t number, const std::map<WorkerId, v1::Worker>& workers);
  void Refuse(int64_t number, const Status& why);
  // These free its workers, if the probe has ended.
  void OnMessage(Context& context, WorkerId worker, const worker::v1::ConnectRequest& message);
  void OnWorkerLost(Context& context, WorkerId worker);

  // Empty while it runs.
  std::optional<StatusOr<v1::ProbeResult>> Peek(int64_t number) const;
  // Drops its result, or stops it and frees its workers.
  void Forget(Context& context, int64_t number);

 private:
  struct Running {
    worker::v1::TaskId task;
    std::map<WorkerId, v1::Worker> workers;  // By rank.
    std::map<WorkerId, v1::ProbeResult> results;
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
