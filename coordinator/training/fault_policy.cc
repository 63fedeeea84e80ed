#include "coordinator/training/fault_policy.h"

#include <algorithm>

#include "common/arithmetic.h"

namespace halfstep::coordinator {
namespace {

// The run of samples that was passed over and has this position, or null.
const v1::Samples* PassedOverAt(const store::v1::Setbacks& setbacks, int64_t position) {
  for (const v1::Samples& run : setbacks.passed_over()) {
    if (position >= run.first() && position < run.first() + run.count()) return &run;
  }
  return nullptr;
}

// The last unbroken run of samples before `end` that were not passed over, cut to `max_samples`.
Range AppliedBefore(const store::v1::Setbacks& setbacks, int64_t end, int64_t max_samples) {
  while (const v1::Samples* run = PassedOverAt(setbacks, end - 1)) end = run->first();
  int64_t begin = std::max<int64_t>(0, end - max_samples);
  for (const v1::Samples& run : setbacks.passed_over()) {
    if (run.first() < end) begin = std::max(begin, run.first() + run.count());
  }
  return {begin, end};
}

}  // namespace

bool BlamesWorker(const store::v1::TrainingState& state, const Diagnosis& diagnosis) {
  const store::v1::FaultEpisode& episode = state.trouble();
  return episode.remedy() != store::v1::REMEDY_UNSPECIFIED && diagnosis.alone &&
         episode.has_suspect_rank() && episode.suspect_rank() == diagnosis.rank;
}

Escalation ChooseRemedy(const Diagnosis& diagnosis, bool can_fall_back,
                        store::v1::TrainingState& state) {
  store::v1::FaultEpisode& episode = *state.mutable_trouble();
  const bool hopeless = diagnosis.fault.cause() == v1::CAUSE_NON_FINITE_WEIGHT;
  if (!hopeless && episode.remedy() == store::v1::REMEDY_UNSPECIFIED) {
    episode.set_remedy(store::v1::REMEDY_OTHER_RANKS);
    if (diagnosis.alone) episode.set_suspect_rank(diagnosis.rank);
    return {};
  }
  episode.set_last_step(state.step() + 1);
  if (episode.first_step() <= 0) {
    episode.set_first_step(episode.last_step());
    episode.set_first_cursor(state.cursor());
  }
  if (hopeless) return {.rolls_back = true};
  if (episode.remedy() == store::v1::REMEDY_OTHER_RANKS && can_fall_back) {
    if (episode.fp32_batches() >= kMaxFp32Batches) return {.rolls_back = true};
    episode.set_remedy(store::v1::REMEDY_FP32);
    episode.set_fp32_batches(episode.fp32_batches() + 1);
    return {};
  }
  episode.set_lost_batches(episode.lost_batches() + 1);
  return {.passes_over = true, .rolls_back = episode.lost_batches() >= kMaxLostBatches};
}

void BeginBatch(const store::v1::Setbacks& setbacks, store::v1::TrainingState& state) {
  store::v1::FaultEpisode& episode = *state.mutable_trouble();
  episode.clear_remedy();
  episode.clear_suspect_rank();
  if (state.step() >= episode.last_step() + kCalmSteps || episode.first_step() == 0)
    state.clear_trouble();
  while (const v1::Samples* run = PassedOverAt(setbacks, state.cursor()))
    state.set_cursor(run->first() + run->count());
}

v1::RollbackEvent PlanRollback(const TrainingView& training, const store::v1::Setbacks& setbacks,
                               const std::set<int64_t>& checkpoints) {
  const store::v1::FaultEpisode& episode = training.state.trouble();
  std::set<int64_t> targets(checkpoints.lower_bound(setbacks.earliest_step()), checkpoints.end());
  // The start stands in for a healthy checkpoint until the first is due, since it is no further
  // back.
  const bool none_healthy = targets.empty() || *targets.begin() >= episode.first_step();
  if (none_healthy && setbacks.earliest_step() == 0 &&
      episode.first_step() <= training.spec.checkpoint().every_steps())
    targets.insert(0);
  if (targets.empty()) targets.insert(checkpoints.empty() ? 0 : *checkpoints.rbegin());
  // The newest from before the episode, unless going there has just not helped. Failing that, the
  // oldest.
  auto target = targets.lower_bound(episode.first_step());
  if (target != targets.begin()) --target;
  v1::RollbackEvent rollback;
  if (setbacks.rollbacks() > 0) {
    if (target != targets.begin() && *target == setbacks.rollback_step()) --target;
    const int64_t batches = std::min(kBatchesBeforeEpisode, episode.first_step() - 1 - *target);
    const Range suspects =
        AppliedBefore(setbacks, episode.first_cursor(), batches * training.spec.batch().size());
    if (suspects.size() > 0) {
      rollback.mutable_passed_over()->set_first(suspects.begin);
      rollback.mutable_passed_over()->set_count(suspects.size());
    }
  }
  rollback.set_from_step(training.state.step());
  rollback.set_step(*target);
  return rollback;
}

}  // namespace halfstep::coordinator
