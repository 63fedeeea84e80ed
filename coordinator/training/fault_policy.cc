#include "coordinator/training/fault_policy.h"

#include <algorithm>

namespace halfstep::coordinator {
namespace {

constexpr int kMaxPassedOver = 1024;

}  // namespace

bool FaultPolicy::BlamesWorker(const Diagnosis& diagnosis) const {
  const store::v1::FaultEpisode& trouble = state_.trouble();
  return remedy() != store::v1::REMEDY_UNSPECIFIED && diagnosis.alone &&
         trouble.has_suspect_rank() && trouble.suspect_rank() == diagnosis.rank;
}

void FaultPolicy::NoteTrouble() {
  store::v1::FaultEpisode& trouble = *state_.mutable_trouble();
  trouble.set_last_step(state_.step() + 1);
  if (trouble.first_step() > 0) return;
  trouble.set_first_step(trouble.last_step());
  trouble.set_first_cursor(state_.cursor());
}

const v1::Samples& FaultPolicy::PassOver(int64_t first, int64_t count) {
  auto& runs = *setbacks_.mutable_passed_over();
  if (runs.size() >= kMaxPassedOver) runs.erase(runs.begin());
  v1::Samples& run = *runs.Add();
  run.set_first(first);
  run.set_count(count);
  return run;
}

FaultPolicy::Rung FaultPolicy::Climb(const Diagnosis& diagnosis, int64_t batch_size,
                                     bool can_fall_back) {
  store::v1::FaultEpisode& trouble = *state_.mutable_trouble();
  const bool hopeless = diagnosis.fault.cause() == v1::CAUSE_NON_FINITE_WEIGHT;
  if (!hopeless && remedy() == store::v1::REMEDY_UNSPECIFIED) {
    trouble.set_remedy(store::v1::REMEDY_OTHER_RANKS);
    if (diagnosis.alone) trouble.set_suspect_rank(diagnosis.rank);
    return Rung::kTryAgain;
  }
  NoteTrouble();
  if (hopeless) return Rung::kRollBack;
  if (remedy() == store::v1::REMEDY_OTHER_RANKS && can_fall_back) {
    if (trouble.fp32_batches() >= kMaxFp32Batches) return Rung::kRollBack;
    trouble.set_remedy(store::v1::REMEDY_FP32);
    trouble.set_fp32_batches(trouble.fp32_batches() + 1);
    return Rung::kTryAgain;
  }
  PassOver(state_.cursor(), batch_size);
  trouble.set_lost_batches(trouble.lost_batches() + 1);
  return trouble.lost_batches() < kMaxLostBatches ? Rung::kPassOver : Rung::kRollBack;
}

void FaultPolicy::OnBatchDone() {
  store::v1::FaultEpisode& trouble = *state_.mutable_trouble();
  trouble.clear_remedy();
  trouble.clear_suspect_rank();
  if (state_.step() >= trouble.last_step() + kCalmSteps || trouble.first_step() == 0)
    state_.clear_trouble();
  while (const v1::Samples* run = RunAt(state_.cursor()))
    state_.set_cursor(run->first() + run->count());
}

const v1::Samples* FaultPolicy::RunAt(int64_t position) const {
  for (const v1::Samples& run : setbacks_.passed_over()) {
    if (position >= run.first() && position < run.first() + run.count()) return &run;
  }
  return nullptr;
}

Range FaultPolicy::AppliedBeforeTrouble(int64_t most) const {
  int64_t end = state_.trouble().first_cursor();
  while (const v1::Samples* run = RunAt(end - 1)) end = run->first();
  int64_t begin = std::max<int64_t>(0, end - most);
  for (const v1::Samples& run : setbacks_.passed_over()) {
    if (run.first() < end) begin = std::max(begin, run.first() + run.count());
  }
  return {begin, end};
}

v1::RollbackEvent FaultPolicy::RollBack(const std::set<int64_t>& checkpoints,
                                        const v1::JobSpec& spec) {
  const store::v1::FaultEpisode& trouble = state_.trouble();
  std::set<int64_t> targets(checkpoints.lower_bound(setbacks_.earliest_step()), checkpoints.end());
  // The start stands in for a healthy one until the first is due, since it is no further back.
  const bool none_healthy = targets.empty() || *targets.begin() >= trouble.first_step();
  if (none_healthy && setbacks_.earliest_step() == 0 &&
      trouble.first_step() <= spec.checkpoint().every_steps())
    targets.insert(0);
  if (targets.empty()) targets.insert(checkpoints.empty() ? 0 : *checkpoints.rbegin());
  // The newest from before the trouble, unless going there has just not helped. Failing that, the
  // oldest.
  auto target = targets.lower_bound(trouble.first_step());
  if (target != targets.begin()) --target;
  v1::RollbackEvent rollback;
  if (setbacks_.rollbacks() > 0) {
    if (target != targets.begin() && *target == setbacks_.rollback_step()) --target;
    const int64_t batches = std::min(kBatchesBeforeTrouble, trouble.first_step() - 1 - *target);
    const Range suspects = AppliedBeforeTrouble(batches * spec.batch().size());
    if (suspects.size() > 0)
      *rollback.mutable_passed_over() = PassOver(suspects.begin, suspects.size());
  }
  rollback.set_from_step(state_.step());
  rollback.set_step(*target);
  setbacks_.set_rollbacks(setbacks_.rollbacks() + 1);
  setbacks_.set_rollback_step(*target);
  setbacks_.set_retiring(true);
  return rollback;
}

}  // namespace halfstep::coordinator
