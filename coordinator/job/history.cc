#include "coordinator/job/history.h"

#include "common/spec/protocol.h"

namespace halfstep::coordinator {
namespace {

void CopyShownFields(const v1::Job& from, v1::Job& to) {
  to.set_history_size(from.history_size());
  *to.mutable_progress() = from.progress();
  if (from.has_state_time()) *to.mutable_state_time() = from.state_time();
  if (from.has_checkpoint_time()) *to.mutable_checkpoint_time() = from.checkpoint_time();
  if (from.has_exported_step()) to.set_exported_step(from.exported_step());
}

}  // namespace

void ShowEvent(const v1::Event& event, v1::Job& job) {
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

google::protobuf::Timestamp ToTimestamp(absl::Time time) {
  const timespec parts = absl::ToTimespec(time);
  google::protobuf::Timestamp timestamp;
  timestamp.set_seconds(parts.tv_sec);
  timestamp.set_nanos(static_cast<int32_t>(parts.tv_nsec));
  return timestamp;
}

History::History(const v1::Job& job) { CopyShownFields(job, shown_); }

void History::WriteTo(v1::Job& job) const { CopyShownFields(shown_, job); }

void History::Append(absl::Time now, v1::Event& event) {
  event.set_index(shown_.history_size() + 1);
  if (!event.has_time()) *event.mutable_time() = ToTimestamp(now);
  ShowEvent(event, shown_);
}

void History::ShowModel(const worker::v1::Formed& formed, int64_t total_steps) {
  v1::Progress& progress = *shown_.mutable_progress();
  progress.set_parameters(formed.parameters());
  if (!formed.task().empty()) progress.set_task(Abridge(Printable(formed.task()), 40));
  progress.clear_trained_parameters();
  if (formed.frozen_parameters() > 0)
    progress.set_trained_parameters(formed.parameters() - formed.frozen_parameters());
  progress.set_total_steps(total_steps);
}

void History::ObserveSpeed(const v1::AttemptEvent& attempt, int64_t steps_left) {
  constexpr double kDecay = 0.98;
  const double applied = attempt.verdict() == v1::VERDICT_APPLY ? 1 : 0;
  seconds_ = seconds_ * kDecay + attempt.seconds();
  steps_ = steps_ * kDecay + applied;
  weight_ = weight_ * kDecay + applied * static_cast<double>(attempt.tokens());
  tokens_ = tokens_ * kDecay + applied * static_cast<double>(ProcessedTokens(attempt));
  v1::Progress& progress = *shown_.mutable_progress();
  if (seconds_ > 0) progress.set_tokens_per_second(tokens_ / seconds_);
  if (seconds_ > 0) progress.set_targets_per_second(weight_ / seconds_);
  if (steps_ > 0) progress.set_seconds_left(static_cast<double>(steps_left) * seconds_ / steps_);
}

bool History::IsNewSlowPath(const std::string& what) {
  constexpr size_t kMaxSlowPaths = 8;
  return slow_paths_.size() < kMaxSlowPaths && slow_paths_.insert(what).second;
}

}  // namespace halfstep::coordinator
