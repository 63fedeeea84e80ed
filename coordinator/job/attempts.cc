#include "coordinator/job/attempts.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "common/arithmetic.h"
#include "common/spec/drills.h"
#include "common/spec/fault_text.h"
#include "common/spec/spec.h"
#include "common/spec/words.h"
#include "coordinator/job/checkpoints.h"
#include "coordinator/job/ending.h"
#include "coordinator/job/members.h"
#include "coordinator/job/miscalculations.h"
#include "coordinator/training/advice.h"
#include "coordinator/training/fault_policy.h"
#include "coordinator/training/step_planner.h"

namespace halfstep::coordinator {
namespace {

// Why a drill that was due had no effect that can be found, if it had none.
std::optional<std::string> WhyIdle(const v1::Drill& drill, Reports reports, bool has_checks) {
  const bool has_rank = drill.rank() < std::ssize(reports);
  if (drill.fault() == "spike" || (IsLasting(drill.fault()) && has_rank)) return std::nullopt;
  if (drill.fault() != "corrupt_replica" && !IsOutage(drill.fault())) {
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

StepMetrics MeasureStep(const JobParts& job, Reports reports, bool applied,
                        const PaceMonitor::Reading& pace) {
  const auto sane = [](double value) { return std::isfinite(value) && value > 0 ? value : 0; };
  const auto ranks = static_cast<double>(reports.size());
  StepMetrics metrics{.job_id = job.id, .applied = applied};
  worker::v1::StepTimings& sum = metrics.timings;
  for (const worker::v1::Report& report : reports) {
    const worker::v1::StepTimings& own = report.trained().timings();
    sum.set_forward_seconds(sum.forward_seconds() + sane(own.forward_seconds()) / ranks);
    sum.set_backward_seconds(sum.backward_seconds() + sane(own.backward_seconds()) / ranks);
    sum.set_reduce_seconds(sum.reduce_seconds() + sane(own.reduce_seconds()) / ranks);
    sum.set_update_seconds(sum.update_seconds() + sane(own.update_seconds()) / ranks);
    sum.set_operations(sum.operations() + sane(own.operations()));
    sum.set_peak_flops(sum.peak_flops() + sane(own.peak_flops()));
  }
  metrics.straggler = job.members()[pace.slowest_rank].name;
  metrics.lag_seconds = pace.lag_seconds;
  return metrics;
}

// Adds the times and the worker's name to the attempt, and puts its lines in the history.
std::vector<v1::Event> NoteAttempt(Transaction& tx, const TaskOutcome& outcome,
                                   Judgement& judgement,
                                   const std::optional<v1::MiscalculationEvent>& miscalculation) {
  v1::AttemptEvent& attempt = judgement.attempt;
  if (!outcome.plan.train().drills().empty()) attempt.set_drill(true);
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
  if (miscalculation) {
    *line.mutable_miscalculation() = *miscalculation;
    lines.push_back(tx.Note(line));
  }
  if (judgement.spikes.spike) {
    *line.mutable_spike() = *judgement.spikes.spike;
    tx.job.layers.Describe(outcome.reports, *line.mutable_spike());
    lines.push_back(tx.Note(line));
  }
  if (judgement.spikes.outcome) {
    v1::SpikeOutcomeEvent& result = *line.mutable_spike_outcome() = *judgement.spikes.outcome;
    if (!result.recovered())
      result.set_checkpoint(CheckpointBeforeSpike(judgement.state, tx.job.checkpoints.steps()));
    lines.push_back(tx.Note(line));
  }
  return lines;
}

// Where no bit depends on who has which micro-batch, a straggler is dealt fewer.
std::vector<int32_t> ShareEnds(const JobParts& job) {
  const v1::BatchSpec& batch = job.spec().batch();
  if (!SumsExactly(job.spec())) return {};
  return job.paces.Balance(job.ranks(), CeilDiv(batch.size(), batch.micro_size()));
}

// Takes the pace of an applied attempt, and puts what it shows of stragglers in the history.
PaceMonitor::Reading NotePace(Transaction& tx, const TaskOutcome& outcome, int64_t step) {
  JobParts& job = tx.job;
  PaceMonitor::Reading pace =
      job.paces.Observe(job.ranks(), outcome.reports, absl::ToDoubleSeconds(outcome.elapsed));
  for (const v1::StragglerEvent& change : pace.changes) {
    v1::Event event;
    *event.mutable_straggler() = change;
    event.mutable_straggler()->set_step(step);
    if (change.action() == "reported" && !ShareEnds(job).empty())
      event.mutable_straggler()->set_action("relieved");
    tx.Note(std::move(event));
  }
  return pace;
}

// Has the workers discard a spot check or a round of an audit. The planner then starts the attempt
// again.
void DiscardRound(Transaction& tx, const TaskOutcome& outcome) {
  worker::v1::Decision decision;
  *decision.mutable_task() = outcome.plan.id();
  decision.set_verdict(v1::VERDICT_RETRY);
  tx.job.time.OnRetried();
  tx.MarkProgress(outcome.plan.id());
  tx.job.barrier.Decide(std::move(decision), tx.job.progress.record());
}

void FailOnVerdict(Transaction& tx, const Judgement& judgement) {
  JobParts& job = tx.job;
  const v1::AttemptEvent& attempt = judgement.attempt;
  const v1::Recovery recovery = SuggestRecovery(
      job.spec(), attempt, judgement.memory_settings, job.checkpoints.steps(),
      attempt.cause() == v1::CAUSE_SPIKE ? judgement.state.spikes().episode().first_step()
                                         : judgement.state.trouble().first_step());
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
  JobParts& job = tx.job;
  worker::v1::Plan plan;
  worker::v1::TrainTask& task = *plan.mutable_train() = PlanAttempt(job.training());
  const std::vector<int32_t> ends = ShareEnds(job);
  task.mutable_share_ends()->Assign(ends.begin(), ends.end());
  task.set_wants_parameter_norms(job.spec().spikes().action() != "ignore" &&
                                 LayerNorms::IsDue(task.step()));
  job.auditor.Adjust(job.spec(), job.members().front().parallel.dp_size, task);
  const std::vector<Member> lost = job.drills.StageOutages(job.ranks(), task);
  job.drills.Assign(job.ranks(), job.auditor.is_repeating(), task);
  tx.StartTask(std::move(plan));
  for (const Member& member : lost) {
    OnMemberLost(tx, member.id, member.name, absl::AbortedError("a drill"));
    tx.Release({member.id});
  }
}

void OnAttemptReported(Transaction& tx, const TaskOutcome& outcome) {
  JobParts& job = tx.job;
  const worker::v1::TrainTask& task = outcome.plan.train();
  const int dp_size = job.members().front().parallel.dp_size;
  if (task.is_spot_check()) {
    job.auditor.OnSpotCheck(task, outcome.reports, dp_size);
    return DiscardRound(tx, outcome);
  }
  Judgement judgement = JudgeAttempt(job.training(), job.restorer.setbacks(), outcome.reports,
                                     job.auditor.Redeals(task));
  std::optional<v1::MiscalculationEvent> miscalculation;
  if (judgement.attempt.has_cause() && judgement.attempt.cause() != v1::CAUSE_SPIKE) {
    job.auditor.Abandon();
  } else {
    const std::optional<AuditFinding> finding =
        job.auditor.OnRound(task, outcome.reports, dp_size, judgement.spikes.spike.has_value());
    if (!finding) return DiscardRound(tx, outcome);
    miscalculation = SettleAudit(tx, *finding, task, judgement);
  }
  const v1::AttemptEvent& attempt = judgement.attempt;
  const bool applied = attempt.verdict() == v1::VERDICT_APPLY;
  std::vector<v1::Event> lines = NoteAttempt(tx, outcome, judgement, miscalculation);
  const PaceMonitor::Reading pace =
      applied ? NotePace(tx, outcome, attempt.step()) : PaceMonitor::Reading();
  applied ? job.time.OnApplied(attempt.step(), pace.lag_seconds) : job.time.OnRetried();
  if (applied && !judgement.state.spikes().has_episode()) job.layers.Remember(outcome.reports);
  job.progress.OnVerdict(judgement, std::move(lines));
  if (judgement.passed_over) job.restorer.PassOver(*judgement.passed_over);
  const bool has_checks = dp_size > 1 || ChecksEveryUpdate(job.spec());
  for (const v1::Drill& drill : task.drills()) {
    if (const std::optional<std::string> why = WhyIdle(drill, outcome.reports, has_checks))
      tx.Warn(fmt::format("the drill at attempt {} {}", attempt.attempt(), *why));
  }
  if (applied && job.checkpoints.owes_expiry()) ExpireCheckpoints(tx);
  tx.MarkProgress(outcome.plan.id());
  if (applied) job.membership.SetCurrent(job.progress.weights());
  job.barrier.Decide(judgement.decision, job.progress.record());

  tx.Emit(MeasureStep(job, outcome.reports, applied, pace));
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
  const store::v1::TrainingState& state = job.training().state;
  if (const store::v1::SpikeEpisode& episode = state.spikes().episode(); episode.owes_rollback()) {
    *event.mutable_rollback() = PlanSpikeRollback(state, job.checkpoints.steps());
    job.restorer.RollBackSpike(
        event.rollback(),
        SpikeRollbacksBefore(job.spec(), job.restorer.setbacks(), episode.first_step()));
  } else if (state.has_last_sound_step()) {
    job.restorer.GoBack(*event.mutable_rollback() = PlanAuditRollback(job));
  } else {
    *event.mutable_rollback() =
        PlanRollback(job.training(), job.restorer.setbacks(), job.checkpoints.steps());
    job.restorer.RollBack(event.rollback());
    if (const auto& lines = job.progress.record().events(); !lines.empty())
      event.mutable_rollback()->set_reason(FaultText(lines[0].attempt()));
  }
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
