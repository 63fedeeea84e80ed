#include "coordinator/job/checkpoint_index.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "coordinator/training/timetable.h"

namespace halfstep::coordinator {

CheckpointIndex::CheckpointIndex(const store::v1::JobRecord& record)
    : published_(record.job().checkpoints().begin(), record.job().checkpoints().end()) {
  if (record.job().has_best_checkpoint()) published_best_ = record.job().best_checkpoint();
}

void CheckpointIndex::WriteTo(store::v1::JobRecord& record) const {
  v1::Job& job = *record.mutable_job();
  job.mutable_checkpoints()->Assign(published_.begin(), published_.end());
  job.clear_best_checkpoint();
  if (published_best_) job.set_best_checkpoint(*published_best_);
}

Status CheckpointIndex::CheckInvariants() const {
  if (std::ranges::is_sorted(published_) &&
      (!published_best_ || std::ranges::binary_search(published_, *published_best_)))
    return OkStatus();
  return absl::InternalError("the list of checkpoints is out of order, or lacks the best");
}

std::optional<int64_t> CheckpointIndex::best() const {
  if (states_.empty()) return std::nullopt;
  const store::v1::TrainingState& newest = states_.rbegin()->second;
  if (steps_.contains(newest.best_step())) return newest.best_step();
  const store::v1::TrainingState* lowest = lowest_loss();
  return lowest == nullptr ? std::nullopt : std::optional(lowest->step());
}

const store::v1::TrainingState* CheckpointIndex::lowest_loss() const {
  const store::v1::TrainingState* lowest = nullptr;
  for (const auto& [step, state] : states_) {
    // A checkpoint from before format 3 does not say what it was validated on.
    const bool comparable =
        state.valid_fingerprint().empty() ||
        state.valid_fingerprint() == states_.rbegin()->second.valid_fingerprint();
    if (comparable && state.validated_step() == step && state.has_validation_loss() &&
        std::isfinite(state.validation_loss()) &&
        (lowest == nullptr || state.validation_loss() < lowest->validation_loss()))
      lowest = &state;
  }
  return lowest;
}

StatusOr<std::optional<store::v1::Manifest>> CheckpointIndex::Open(FoundCheckpoints found) {
  steps_.clear();
  states_.clear();
  for (const auto& [step, manifest] : found) {
    if (absl::IsDataLoss(manifest.status())) MarkDamaged(step, manifest.status());
    if (damaged_.contains(step)) continue;
    steps_.insert(step);
    if (manifest.ok()) states_[step] = manifest->state();
  }
  if (found.empty()) return std::nullopt;
  if (steps_.empty()) {
    return Annotate(damaged_.rbegin()->second,
                    "no checkpoint can be loaded (to start again, use --from-step 0)");
  }
  HS_ASSIGN_OR_RETURN(store::v1::Manifest newest, std::move(found[*steps_.rbegin()]));
  return newest;
}

void CheckpointIndex::Close() {
  steps_.clear();
  states_.clear();
  damaged_.clear();
}

void CheckpointIndex::Publish() {
  published_.assign(steps_.begin(), steps_.end());
  published_best_ = best();
}

std::map<int64_t, Status> CheckpointIndex::TakeDamaged() { return std::exchange(damaged_, {}); }

void CheckpointIndex::Add(const store::v1::TrainingState& state) {
  steps_.insert(state.step());
  states_[state.step()] = state;
  owes_expiry_ = true;
}

std::vector<int64_t> CheckpointIndex::Expire(int keep, const std::vector<int64_t>& needed,
                                             int64_t first_faulty_step) {
  owes_expiry_ = false;
  std::vector<int64_t> expired(
      steps_.begin(), std::prev(steps_.end(), std::min<int64_t>(keep, std::ssize(steps_))));
  std::erase(expired, CheckpointBefore(first_faulty_step, steps_));
  std::erase(expired, best().value_or(0));
  for (const int64_t step : needed) std::erase(expired, step);
  for (const int64_t old : expired) {
    steps_.erase(old);
    states_.erase(old);
  }
  return expired;
}

}  // namespace halfstep::coordinator
