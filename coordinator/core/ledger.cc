#include "coordinator/core/ledger.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace halfstep::coordinator {

StatusOr<std::optional<v1::Manifest>> Ledger::Open(FoundCheckpoints found) {
  steps_.clear();
  scores_.clear();
  for (const auto& [step, manifest] : found) {
    if (absl::IsDataLoss(manifest.status())) MarkDamaged(step, manifest.status());
    if (damaged_.contains(step)) continue;
    steps_.insert(step);
    if (manifest.ok()) Enter(manifest->state());
  }
  if (found.empty()) return std::nullopt;
  if (steps_.empty()) {
    return Annotate(damaged_.rbegin()->second,
                    "no checkpoint can be loaded (to start again, move checkpoints/ away)");
  }
  HS_ASSIGN_OR_RETURN(v1::Manifest newest, std::move(found[*steps_.rbegin()]));
  return newest;
}

std::map<int64_t, Status> Ledger::TakeDamaged() { return std::exchange(damaged_, {}); }

void Ledger::Enter(const v1::TrainingState& state) {
  steps_.insert(state.step());
  if (state.validated_step() == state.step() && state.has_validation_loss() &&
      std::isfinite(state.validation_loss()))
    scores_.emplace(state.validation_loss(), state.step());
}

std::optional<int64_t> Ledger::best() const {
  return scores_.empty() ? std::nullopt : std::optional(scores_.begin()->second);
}

std::vector<int64_t> Ledger::Add(const v1::TrainingState& state, int keep,
                                 int64_t first_troubled_step) {
  Enter(state);
  std::vector<int64_t> expired(
      steps_.begin(), std::prev(steps_.end(), std::min<int64_t>(keep, std::ssize(steps_))));
  if (const auto troubled = steps_.lower_bound(first_troubled_step); troubled != steps_.begin())
    std::erase(expired, *std::prev(troubled));
  std::erase(expired, best().value_or(0));
  for (const int64_t old : expired) steps_.erase(old);
  std::erase_if(scores_, [&](const auto& score) { return !steps_.contains(score.second); });
  return expired;
}

}  // namespace halfstep::coordinator
