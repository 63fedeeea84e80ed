#include "coordinator/job/checkpoint_index.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace halfstep::coordinator {

StatusOr<std::optional<store::v1::Manifest>> CheckpointIndex::Open(FoundCheckpoints found) {
  steps_.clear();
  states_.clear();
  for (const auto& [step, manifest] : found) {
    if (absl::IsDataLoss(manifest.status())) MarkDamaged(step, manifest.status());
    if (damaged_.contains(step)) continue;
    steps_.insert(step);
    if (manifest.ok()) Add(manifest->state());
  }
  if (found.empty()) return std::nullopt;
  if (steps_.empty()) {
    return Annotate(damaged_.rbegin()->second,
                    "no checkpoint can be loaded (to start again, use --from-step 0)");
  }
  HS_ASSIGN_OR_RETURN(store::v1::Manifest newest, std::move(found[*steps_.rbegin()]));
  return newest;
}

std::map<int64_t, Status> CheckpointIndex::TakeDamaged() { return std::exchange(damaged_, {}); }

void CheckpointIndex::Add(const store::v1::TrainingState& state) {
  steps_.insert(state.step());
  states_[state.step()] = state;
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

std::vector<int64_t> CheckpointIndex::Expire(int keep, const std::vector<int64_t>& needed,
                                             int64_t first_troubled_step) {
  std::vector<int64_t> expired(
      steps_.begin(), std::prev(steps_.end(), std::min<int64_t>(keep, std::ssize(steps_))));
  if (const auto troubled = steps_.lower_bound(first_troubled_step); troubled != steps_.begin())
    std::erase(expired, *std::prev(troubled));
  std::erase(expired, best().value_or(0));
  for (const int64_t step : needed) std::erase(expired, step);
  for (const int64_t old : expired) {
    steps_.erase(old);
    states_.erase(old);
  }
  return expired;
}

}  // namespace halfstep::coordinator
