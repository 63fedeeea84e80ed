#include "coordinator/job/lifecycle.h"

#include "common/spec/words.h"

namespace halfstep::coordinator {

Lifecycle::Lifecycle(const store::v1::JobRecord& record)
    : public_state_(record.job().state()),
      reason_(record.job().reason()),
      invalid_(record.job().invalid()),
      doubts_weights_(record.doubts_weights()) {
  const v1::Job& job = record.job();
  if (job.cancelling()) pending_ |= Bit(Command::kCancel);
  if (job.pending().pause()) pending_ |= Bit(Command::kPause);
  if (job.pending().checkpoint()) pending_ |= Bit(Command::kCheckpoint);
  if (job.pending().export_()) pending_ |= Bit(Command::kExport);
  if (job.pending().has_export_step()) export_step_ = job.pending().export_step();
  if (record.has_ending()) ending_ = {record.ending(), record.ending_invalid()};
}

void Lifecycle::WriteTo(store::v1::JobRecord& record) const {
  v1::Job& job = *record.mutable_job();
  job.set_state(public_state_);
  job.set_reason(reason_);
  job.set_invalid(invalid_);
  job.set_cancelling(Pending(Command::kCancel));
  job.mutable_pending()->set_pause(Pending(Command::kPause));
  job.mutable_pending()->set_checkpoint(Pending(Command::kCheckpoint));
  job.mutable_pending()->set_export_(Pending(Command::kExport));
  job.mutable_pending()->clear_export_step();
  if (const std::optional<int64_t> step = export_step())
    job.mutable_pending()->set_export_step(*step);
  record.clear_ending();
  if (ending_) *record.mutable_ending() = ending_->event;
  record.set_ending_invalid(ending_ && ending_->invalid);
  record.set_doubts_weights(doubts_weights_);
}

Status Lifecycle::CheckInvariants() const {
  if (stopped() && (pending_ != 0 || ending_))
    return absl::InternalError("a job that has stopped still owes a command or an ending");
  return OkStatus();
}

Lifecycle::State Lifecycle::state() const {
  if (HasEnded(public_state_)) return State::kEnded;
  if (public_state_ == v1::JOB_STATE_PAUSED) return State::kPaused;
  if (ending_ || Pending(Command::kCancel) || Pending(Command::kPause)) return State::kStopping;
  if (public_state_ == v1::JOB_STATE_RUNNING) return State::kRunning;
  return public_state_ == v1::JOB_STATE_STARTING ? State::kStarting : State::kQueued;
}

bool Lifecycle::stopped() const { return HasStopped(public_state_); }

Status Lifecycle::CheckOpenToCommands(const std::string& id) const {
  if (state() == State::kEnded) {
    return Error(
        StatusCode::kFailedPrecondition, "{} has {}; `halfstep resume` would start it again", id,
        public_state_ == v1::JOB_STATE_CANCELLED ? "been cancelled" : WordFor(public_state_));
  }
  if (!Pending(Command::kCancel) && !ending_) return OkStatus();
  return Error(StatusCode::kFailedPrecondition,
               "{} is writing its last files; try again once it has stopped", id);
}

std::optional<v1::StateEvent> Lifecycle::OwedStop() const {
  if (ending_) return ending_->event;
  if (!Pending(Command::kCancel) && !Pending(Command::kPause)) return std::nullopt;
  v1::StateEvent event;
  event.set_state(Pending(Command::kCancel) ? v1::JOB_STATE_CANCELLED : v1::JOB_STATE_PAUSED);
  return event;
}

bool Lifecycle::Enter(const v1::StateEvent& event) {
  if (public_state_ == event.state()) return false;
  public_state_ = event.state();
  reason_ = event.reason();
  return true;
}

void Lifecycle::Request(Command command) {
  pending_ |= Bit(command);
  if (command == Command::kCancel) {
    Clear(Command::kExport);
    // A paused job that was woken for an export is not to go back to being paused.
    if (ending_ && ending_->event.state() == v1::JOB_STATE_PAUSED) ending_.reset();
  } else if (command == Command::kExport && stopped()) {
    ending_ = {.invalid = invalid_};
    ending_->event.set_state(public_state_);
    if (!reason_.empty()) ending_->event.set_reason(reason_);
  }
}

void Lifecycle::BeginEnding(Ending ending) {
  Clear(Command::kExport);
  ending_ = std::move(ending);
}

void Lifecycle::FinishStopping() {
  invalid_ = ending_ && ending_->invalid;
  pending_ = 0;
  ending_.reset();
  doubts_weights_ = false;
}

}  // namespace halfstep::coordinator
