// How events show in a job's progress.
#pragma once

#include <cstdint>

#include "halfstep/v1/job.pb.h"

namespace halfstep::coordinator {

// Brings a job up to date with the next event of its history.
inline void ShowEvent(const v1::Event& event, v1::Job& job) {
  job.set_history_size(event.index());
  v1::Progress& progress = *job.mutable_progress();
  if (event.has_attempt()) {
    progress.set_attempt(event.attempt().attempt());
    progress.set_loss_scale(event.attempt().loss_scale());
    const bool applied = event.attempt().verdict() == v1::VERDICT_APPLY;
    progress.set_step(event.attempt().step() - (applied ? 0 : 1));
    if (applied) progress.set_loss(event.attempt().loss());
  } else if (event.has_validation()) {
    *progress.mutable_validation() = event.validation();
  } else if (event.has_state()) {
    *job.mutable_state_time() = event.time();
  } else if (event.has_checkpoint()) {
    *job.mutable_checkpoint_time() = event.time();
  } else if (event.has_export_()) {
    job.set_exported_step(event.export_().step());
  } else if (event.has_generation()) {
    progress.set_step(event.generation().step());
  } else if (event.has_rollback()) {
    progress.set_step(event.rollback().step());
    if (progress.validation().step() > progress.step()) progress.clear_validation();
  }
}

// Speed over roughly the last 50 attempts. All of them take time, but only applied ones count, so a
// job that skips every step shows no speed.
class Speedometer {
 public:
  void Observe(const v1::AttemptEvent& attempt, int64_t steps_left, v1::Progress& progress) {
    constexpr double kDecay = 0.98;
    const double applied = attempt.verdict() == v1::VERDICT_APPLY ? 1 : 0;
    seconds_ = seconds_ * kDecay + attempt.seconds();
    steps_ = steps_ * kDecay + applied;
    tokens_ = tokens_ * kDecay + applied * static_cast<double>(attempt.tokens());
    if (seconds_ > 0) progress.set_tokens_per_second(tokens_ / seconds_);
    if (steps_ > 0) progress.set_seconds_left(static_cast<double>(steps_left) * seconds_ / steps_);
  }

 private:
  double seconds_ = 0;
  double steps_ = 0;
  double tokens_ = 0;
};

}  // namespace halfstep::coordinator
