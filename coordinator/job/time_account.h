#pragma once

#include <absl/time/time.h>

#include <cstdint>
#include <utility>

#include "halfstep/worker/v1/messages.pb.h"

namespace halfstep::coordinator {

// What a job's time is going to.
enum class Pursuit : uint8_t {
  kStopped,  // Which is not counted.
  kQueueing,
  kLoading,  // Starting, or recovery once the job has trained.
  kAttempt,  // Which counts when its verdict comes.
  kValidation,
  kCheckpoint,
  kChecks,
};

// Owns the division of a job's time by the wall clock. The totals only grow.
class TimeAccount {
 public:
  // Goes on from the stored `record`. The time since then is recovery if the job `was_running`.
  TimeAccount(worker::v1::TimeRecord record, bool was_running)
      : record_(std::move(record)),
        pursuit_(was_running && record_.time_nanos() > 0 ? Pursuit::kLoading : Pursuit::kStopped),
        has_trained_(was_running) {}

  const worker::v1::TimeRecord& record() const { return record_; }

  // Counts the time up to `now`. Call it before anything else in each event.
  void CountUpTo(absl::Time now);
  // The time from here on goes to `pursuit`. An attempt that has had no verdict counts as recovery.
  void Begin(Pursuit pursuit);
  // The attempt under way is applied as `step`. For `lag_seconds` of it most ranks were waiting.
  void OnApplied(int64_t step, double lag_seconds);
  // The job has been resumed from `step` on purpose, so the steps after that are new work.
  void StartOverFrom(int64_t step) { record_.set_furthest_step(step); }
  // The attempt under way is not applied, or was a round of an audit.
  void OnRetried();
  // The attempt or the validation under way has been given up.
  void OnCutShort();

 private:
  worker::v1::TimeRecord record_;
  Pursuit pursuit_;
  bool has_trained_;         // Since the job was submitted or resumed.
  double task_seconds_ = 0;  // Spent on the task that is under way.
};

}  // namespace halfstep::coordinator
