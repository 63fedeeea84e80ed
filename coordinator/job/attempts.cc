#include "coordinator/job/attempts.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "common/spec/fault_text.h"
#include "common/spec/spec.h"
#include "common/spec/words.h"
#include "coordinator/job/checkpoints.h"
#include "coordinator/job/ending.h"
#include "coordinator/training/advice.h"
#include "coordinator/training/fault_policy.h"
#include "coordinator/training/step_planner.h"

namespace halfstep::coordinator {
namespace {

// Why a drill that was due had no effect that can be found, if it had none.
std::optional<std::string> WhyIdle(const v1::Drill& drill, Reports reports, bool has_checks) {
  const bool has_rank = drill.rank() < std::ssize(reports);
  if (drill.fault() != "corrupt_replica") {
    const worker::v1::Trained& trained =
        has_rank ? reports[drill.rank()].trained() : worker::v1::Trained::default_instance();
    if (trained.scores().weight() > 0 || trained.worked() || trained.has_fault())
      return std::nullopt;
    return fmt::format("did not fire, since rank {} had no samples", drill.rank());
  }
  if (!has_rank) return fmt::format("did not fire, since there was no rank {}", drill.rank());
  if (has_checks) return std::nullopt;
  return "did not fire, since one replica has no other to differ from, and "
         "workers.compare_every_steps is not 1";
}

StepMetrics MeasureStep(const JobParts& job, Reports reports, bool applied) {
  const auto sane = [](double value) { return std::isfinite(value) && value > 0 ? value : 0; };
  const auto ranks = static_cast<double>(reports.size());
  StepMetrics metrics{.job_id = job.id, .applied = applied};
  worker::v1::StepTimings& sum = metrics.timings;
  std::vector<double> passes;
  for (const worker::v1::Report& report : reports) {
    const worker::v1::StepTimings& own = report.trained().timings();
    sum.set_forward_seconds(sum.forward_seconds() + sane(own.forward_seconds()) / ranks);
    sum.set_backward_seconds(sum.backward_seconds() + sane(own.backward_seconds()) / ranks);
    sum.set_reduce_seconds(sum.reduce_seconds() + sane(own.reduce_seconds()) / ranks);
    sum.set_update_seconds(sum.update_seconds() + sane(own.update_seconds()) / ranks);
    sum.set_operations(sum.operations() + sane(own.operations()));
    sum.set_peak_flops(sum.peak_flops() + sane(own.peak_flops()));
    passes.push_back(sane(own.forward_seconds() + own.backward_seconds()));
  }
  const auto slowest = std::ranges::max_element(passes);
  metrics.straggler = job.members()[slowest - passes.begin()].name;
  metrics.lag_seconds = *slowest;
  const auto median = passes.begin() + (std::ssize(passes) - 1) / 2;
  std::ranges::nth_element(passes, median);
  metrics.lag_seconds -= *median;
  return metrics;
}

// Adds the times and the worker's name to the attempt, and puts its lines in the history.
std::vector<v1::Event> NoteAttempt(Transaction& tx, const TaskOutcome& outcome,
                                   Judgement& judgement) {
  v1::AttemptEvent& attempt = judgement.attempt;
  double busy_seconds = 0;
  for (const worker::v1::Report& report : outcome.reports) busy_seconds += report.busy_seconds();
  attempt.set_seconds(absl::ToDoubleSeconds(outcome.elapsed));
  attempt.set_barrier_seconds(std::max(0.0, attempt.seconds() - busy_seconds / attempt.workers()));
  if (attempt.has_rank()) attempt.set_worker(tx.job.members()[attempt.rank()].name);
  if (judgement.blames_worker && attempt.has_advice() &&
      attempt.cause() != v1::CAUSE_OUT_OF_MEMORY) {
    attempt.set_advice(
        fmt::format("the fault stayed with {0} when its samples went to another worker; replace "
                    "it, or keep it out with `halfstep workers --cordon {0}`",
                    attempt.worker()));
  }
  v1::Event line;
  *line.mutable_attempt() = attempt;
  std::vector<v1::Event> lines;
  lines.push_back(tx.Note(line));
  if (judgement.statistics) {
    *line.mutable_statistics() = *std::move(judgement.statistics);
    lines.push_back(tx.Note(line));
  }
  return lines;
}

void FailOnVerdict(Transaction& tx, const Judgement& judgement) {
  JobParts& job = tx.job;
  const v1::AttemptEvent& attempt = judgement.attempt;
  const v1::Recovery recovery =
      SuggestRecovery(job.spec(), attempt, judgement.memory_settings, job.checkpoints.steps(),
                      judgement.state.trouble().first_step());
  job.lifecycle.SetDoubtsWeights(judgement.doubts_weights);
  if (attempt.cause() == v1::CAUSE_NON_FINITE_WEIGHT) tx.ForgetReplicas();
  EndJob(
      tx, v1::JOB_STATE_FAILED,
      Error(StatusCode::kAborted, "step {} {}, at loss scale {}: {}: {}, in {}; {}", attempt.step(),
            judgement.gives_up, ScaleText(attempt.loss_scale()), WordFor(attempt.cause()),
            FaultText(attempt), SamplesText(attempt.batch(), 3), attempt.advice()),
      &recovery);
}

}  // namespace

void StartAttempt(Transaction& tx) {
  worker::v1::Plan plan;
  *plan.mutable_train() = PlanAttempt(tx.job.training());
  tx.StartTask(std::move(plan));
}

void OnAttemptReported(Transaction& tx, const TaskOutcome& outcome) {
  JobParts& job = tx.job;
  Judgement judgement = JudgeAttempt(job.training(), job.restorer.setbacks(), outcome.reports);
  const v1::AttemptEvent& attempt = judgement.attempt;
  const bool applied = attempt.verdict() == v1::VERDICT_APPLY;
  std::vector<v1::Event> lines = NoteAttempt(tx, outcome, judgement);
  job.progress.OnVerdict(judgement, std::move(lines));
  if (judgement.passed_over) job.restorer.PassOver(*judgement.passed_over);
  const bool has_checks =
      job.members().front().parallel.dp_size > 1 || ChecksEveryUpdate(job.spec());
  for (const v1::Drill& drill : outcome.plan.train().drills()) {
    if (const std::optional<std::string> why = WhyIdle(drill, outcome.reports, has_checks))
      tx.Warn(fmt::format("the drill at attempt {} {}", attempt.attempt(), *why));
  }
  if (applied && job.checkpoints.owes_expiry()) ExpireCheckpoints(tx);
  tx.MarkProgress(outcome.plan.id());
  if (applied) job.membership.SetCurrent(job.progress.weights());
  job.barrier.Decide(judgement.decision, job.progress.record());

  tx.Emit(MeasureStep(job, outcome.reports, applied));
  job.history.ObserveSpeed(attempt, job.training().length.total_steps - job.step());
  job.watchdog.ForgiveAll();
  // A fault that no scale explains may be one replica's doing, and must not cost a batch if it is.
  job.consistency.SetSuspicious(attempt.has_advice() && !judgement.scale_helps);
  if (attempt.verdict() == v1::VERDICT_FAIL) return FailOnVerdict(tx, judgement);
  if (judgement.micro_size || judgement.recomputes)
    tx.Warn(job.settings.SaveMemory(judgement) + " from here on, to save memory");
}

void OnAttemptDeferred(Transaction& tx, const TaskOutcome& outcome) {
  tx.job.progress.OnRequested(outcome.reports);
  tx.MarkProgress(outcome.plan.id());
  // Only a new generation takes a gradient from a worker without a verdict.
  if (std::ranges::any_of(outcome.reports, &worker::v1::Report::has_trained)) tx.EndGeneration();
}

void RollBack(Transaction& tx) {
  JobParts& job = tx.job;
  v1::Event event;
  *event.mutable_rollback() =
      PlanRollback(job.training(), job.restorer.setbacks(), job.checkpoints.steps());
  job.restorer.RollBack(event.rollback());
  if (const auto& lines = job.progress.record().events(); !lines.empty())
    event.mutable_rollback()->set_reason(FaultText(lines[0].attempt()));
  tx.Note(std::move(event));
  tx.ForgetReplicas();
}

void WarnOfDrillsLeft(Transaction& tx) {
  const int64_t last = tx.job.progress.record().state().attempt();
  std::set<int64_t> planned;
  for (const v1::Drill& drill : tx.job.spec().drills())
    planned.insert(drill.attempts().begin(), drill.attempts().end());
  const auto next = planned.upper_bound(last);
  if (next == planned.end()) return;
  tx.Warn(
      fmt::format("the drills from attempt {} on did not fire, since the job ended at attempt {}",
                  *next, last));
}

}  // namespace halfstep::coordinator
