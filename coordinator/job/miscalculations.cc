#include "coordinator/job/miscalculations.h"

#include <algorithm>
#include <array>

namespace halfstep::coordinator {
namespace {

constexpr int kMaxWorkersNamed = 16;
// No rounding puts two results this far apart, so one of them is wrong.
constexpr double kGrossFactor = 2;

// Whether it is certain that `rank` itself is why it was outvoted. Its input may come from another
// stage, and another kind of device or build rounds in its own way.
bool IsCertain(const JobParts& job, const AuditFinding& finding, int rank) {
  const Member& member = job.members()[rank];
  const int dp_size = member.parallel.dp_size;
  if (std::ranges::count(finding.outvoted, rank % dp_size,
                         [&](int other) { return other % dp_size; }) > 1)
    return false;
  if (finding.erratic.contains(rank) || finding.factor >= kGrossFactor) return true;
  return std::ranges::all_of(std::array{1, 2, dp_size - 1, dp_size - 2}, [&](int shift) {
    const int witness =
        rank - member.parallel.dp_rank + (member.parallel.dp_rank + shift) % dp_size;
    return job.members()[witness].build == member.build;
  });
}

}  // namespace

std::optional<v1::MiscalculationEvent> SettleAudit(Transaction& tx, const AuditFinding& finding,
                                                   const worker::v1::TrainTask& task,
                                                   Judgement& judgement) {
  JobParts& job = tx.job;
  if (finding.agrees()) return std::nullopt;
  if (finding.is_noisy) {
    job.auditor.Rest(job.spec(), task.step());
    if (job.auditor.IsFirstNoise())
      tx.Warn(fmt::format(
          "the workers' own results for the same work vary by {:.2g}%, so a device that "
          "miscalculates may go unnoticed",
          100 * (finding.factor - 1)));
    return std::nullopt;
  }
  std::set<int> named;
  for (const int rank : finding.outvoted) {
    if (IsCertain(job, finding, rank)) named.insert(rank);
  }
  const bool is_settled = !named.empty();
  if (!is_settled) {
    named = finding.outvoted;
    named.insert(finding.disputing.begin(), finding.disputing.end());
    job.auditor.Rest(job.spec(), task.step());
  }
  v1::MiscalculationEvent event;
  event.set_step(task.step());
  event.set_factor(finding.factor);
  bool has_lasted = false;
  event.set_action(is_settled ? "repeated" : "unsettled");
  for (const int rank : named) {
    const Member& member = job.members()[rank];
    if (event.workers_size() < kMaxWorkersNamed) event.add_workers(member.name);
    // With fewer, the results that outvote a worker are partly its own.
    if (!is_settled || member.parallel.dp_size < 3) continue;
    // A cordon goes by name, and an owner's own workers could take that of any in the pool.
    const bool cordons =
        !job.drills.HasMiscalculated(member.id) && (job.owner.empty() || !job.has_own_workers);
    event.set_action(cordons ? "cordoned" : "left_out");
    tx.KeepOut(member.id, cordons);
    has_lasted |= !finding.erratic.contains(rank) && !finding.is_blatant;
  }
  const bool is_passing = is_settled || !finding.erratic.empty();
  if (is_passing || finding.factor >= kGrossFactor)
    RejectAsMiscalculated(job.training(), is_settled ? std::optional(*named.begin()) : std::nullopt,
                          /*gives_up=*/!is_passing, judgement);
  // A worker that repeats its error may have made it in every step since the last audit.
  const int64_t interval = job.spec().workers().audit_every_steps();
  if (has_lasted && interval > 0 && job.step() % interval != 0)
    judgement.state.set_last_sound_step(job.step() / interval * interval);
  return event;
}

v1::RollbackEvent PlanAuditRollback(const JobParts& job) {
  const int64_t sound = job.training().state.last_sound_step();
  const int64_t earliest = job.restorer.setbacks().earliest_step();
  std::set<int64_t> targets(job.checkpoints.steps().lower_bound(earliest),
                            job.checkpoints.steps().end());
  // The start stands in for a checkpoint only while it is near.
  if (targets.empty() || (earliest == 0 && sound == 0)) targets.insert(earliest);
  const auto later = targets.upper_bound(sound);
  v1::RollbackEvent rollback;
  rollback.set_from_step(job.step());
  rollback.set_step(later == targets.begin() ? *later : *std::prev(later));
  rollback.set_reason(fmt::format(
      "a worker may have miscalculated every step after {}{}", sound,
      rollback.step() > sound ? ", and the job has no checkpoint from that far back" : ""));
  return rollback;
}

}  // namespace halfstep::coordinator
