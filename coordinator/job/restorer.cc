#include "coordinator/job/restorer.h"

#include <utility>

namespace halfstep::coordinator {

Status Restorer::CheckInvariants() const {
  if (setbacks_.tentative() && !setbacks_.retiring())
    return absl::InternalError("checkpoints were set aside for a rollback that is on trial");
  return OkStatus();
}

Restorer::State Restorer::state() const {
  if (listing_) return State::kListing;
  if (!point_) return State::kUnread;
  return point_->ok() ? State::kReady : State::kFailed;
}

OpenFolder Restorer::BeginListing(int keep) {
  listing_ = true;
  OpenFolder open;
  if (setbacks_.retiring()) open.last_step = setbacks_.rollback_step();
  if (!setbacks_.keeps_retired()) open.max_undone = keep;
  open.undone.insert(setbacks_.undone().begin(), setbacks_.undone().end());
  open.tentative = setbacks_.tentative();
  return open;
}

void Restorer::OnListed(StatusOr<RestorePoint> point, int64_t free_bytes, int64_t attempt) {
  listing_ = false;
  point_.emplace(std::move(point));
  free_bytes_ = free_bytes;
  if (setbacks_.tentative()) return;
  if (setbacks_.retiring()) (*setbacks_.mutable_undone())[setbacks_.rollback_step()] = attempt;
  setbacks_.set_retiring(false);
  setbacks_.set_keeps_retired(false);
}

void Restorer::OnListingFailed(const Status& why) {
  listing_ = false;
  point_.emplace(why);
}

void Restorer::PassOver(const v1::Samples& samples) {
  constexpr int kMaxPassedOver = 1024;
  auto& runs = *setbacks_.mutable_passed_over();
  if (runs.size() >= kMaxPassedOver) runs.erase(runs.begin());
  *runs.Add() = samples;
}

void Restorer::RollBack(const v1::RollbackEvent& rollback) {
  setbacks_.set_rollbacks(setbacks_.rollbacks() + 1);
  GoBack(rollback);
}

void Restorer::RollBackSpike(const v1::RollbackEvent& rollback, int earlier) {
  setbacks_.set_spike_rollbacks(earlier + 1);
  setbacks_.set_spike_rollback_from(rollback.from_step());
  GoBack(rollback);
}

void Restorer::GoBack(const v1::RollbackEvent& rollback) {
  if (rollback.has_passed_over()) PassOver(rollback.passed_over());
  setbacks_.set_rollback_step(rollback.step());
  setbacks_.set_retiring(true);
}

void Restorer::OnResumed(std::optional<int64_t> from_step, bool failed) {
  setbacks_.clear_earliest_step();
  if (failed) {
    setbacks_.clear_rollbacks();
    setbacks_.clear_spike_rollbacks();
    setbacks_.clear_passed_over();
  }
  if (!from_step) return;
  setbacks_.set_rollback_step(*from_step);
  setbacks_.set_retiring(true);
  setbacks_.set_keeps_retired(true);
  setbacks_.set_tentative(true);
  rollback_reason_ = "it was resumed from there";
}

std::string Restorer::OnFormed() {
  setbacks_.set_tentative(false);
  return std::exchange(rollback_reason_, "");
}

void Restorer::OnStopped() {
  rollback_reason_.clear();
  if (!setbacks_.tentative()) return;
  setbacks_.clear_tentative();
  setbacks_.clear_retiring();
  setbacks_.clear_keeps_retired();
}

}  // namespace halfstep::coordinator
