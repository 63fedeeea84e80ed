#pragma once

#include <map>
#include <optional>

#include "coordinator/core/effects.h"

namespace halfstep::coordinator {

// The probes that wait for a worker, those that run on one that they have borrowed, and those whose
// result has yet to be taken. Nothing of them is stored.
class Probes {
 public:
  // Checks a probe, and resolves its job.
  static StatusOr<v1::Probe> Resolve(v1::Probe probe);

  bool Holds(WorkerId worker) const { return running_.contains(worker); }

  // Returns its number.
  int64_t Add(v1::ProbeTask task);
  std::vector<int64_t> Waiting() const;
  // One of these ends a probe's wait.
  void Start(Context& context, int64_t number, WorkerId worker, const v1::Worker& info);
  void Refuse(int64_t number, const Status& why);
  // These free the worker, if the probe has ended.
  void OnReport(Context& context, WorkerId worker, const v1::Report& report);
  void OnWorkerLost(WorkerId worker);

  // Empty while it runs.
  std::optional<StatusOr<v1::ProbeResult>> Peek(int64_t number) const;
  // Drops its result, or stops it and frees its worker.
  void Forget(Context& context, int64_t number);

 private:
  struct Running {
    int64_t number = 0;
    v1::TaskId task;
    v1::Worker worker;
  };

  void Release(Context& context, WorkerId worker) const;
  void End(WorkerId worker, StatusOr<v1::ProbeResult> result);

  int64_t last_number_ = 0;
  std::map<int64_t, v1::ProbeTask> waiting_;
  std::map<WorkerId, Running> running_;
  std::map<int64_t, std::optional<StatusOr<v1::ProbeResult>>> results_;
};

}  // namespace halfstep::coordinator
