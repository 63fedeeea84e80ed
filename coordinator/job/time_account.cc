#include "coordinator/job/time_account.h"

#include <algorithm>
#include <utility>

namespace halfstep::coordinator {

void TimeAccount::CountUpTo(absl::Time now) {
  // A longer gap is a machine that was off, or a clock that was set.
  constexpr double kLongestGapSeconds = 600;
  const int64_t nanos = std::max<int64_t>(1, absl::ToUnixNanos(now));
  const double seconds =
      std::clamp(static_cast<double>(nanos - record_.time_nanos()) / 1e9, 0.0, kLongestGapSeconds);
  record_.set_time_nanos(nanos);
  v1::Goodput& sums = *record_.mutable_goodput();
  switch (pursuit_) {
    case Pursuit::kStopped:
      return;
    case Pursuit::kQueueing:
      return sums.set_queue_seconds(sums.queue_seconds() + seconds);
    case Pursuit::kLoading:
      return has_trained_ ? sums.set_recovery_seconds(sums.recovery_seconds() + seconds)
                          : sums.set_start_seconds(sums.start_seconds() + seconds);
    case Pursuit::kAttempt:
    case Pursuit::kValidation:
      task_seconds_ += seconds;
      return;
    case Pursuit::kCheckpoint:
      return sums.set_checkpoint_seconds(sums.checkpoint_seconds() + seconds);
    case Pursuit::kChecks:
      return sums.set_retry_seconds(sums.retry_seconds() + seconds);
  }
}

void TimeAccount::OnCutShort() {
  v1::Goodput& sums = *record_.mutable_goodput();
  sums.set_recovery_seconds(sums.recovery_seconds() + std::exchange(task_seconds_, 0));
}

void TimeAccount::Begin(Pursuit pursuit) {
  v1::Goodput& sums = *record_.mutable_goodput();
  if (pursuit_ == Pursuit::kValidation)
    sums.set_validation_seconds(sums.validation_seconds() + std::exchange(task_seconds_, 0));
  OnCutShort();
  pursuit_ = pursuit;
  has_trained_ &= pursuit != Pursuit::kStopped;
}

void TimeAccount::OnApplied(int64_t step, double lag_seconds) {
  has_trained_ = true;
  // A step that is redone is left for Begin, to count as recovery.
  if (step <= record_.furthest_step()) return;
  record_.set_furthest_step(step);
  const double seconds = std::exchange(task_seconds_, 0);
  const double lag = std::min(lag_seconds, seconds);
  v1::Goodput& sums = *record_.mutable_goodput();
  sums.set_straggler_seconds(sums.straggler_seconds() + lag);
  sums.set_training_seconds(sums.training_seconds() + seconds - lag);
}

void TimeAccount::OnRetried() {
  v1::Goodput& sums = *record_.mutable_goodput();
  sums.set_retry_seconds(sums.retry_seconds() + std::exchange(task_seconds_, 0));
}

}  // namespace halfstep::coordinator
