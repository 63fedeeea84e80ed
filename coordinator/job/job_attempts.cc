// What a Job does with the verdict on an attempt.

#include <algorithm>
#include <cmath>
#include <set>

#include "common/spec/fault_text.h"
#include "common/spec/words.h"
#include "coordinator/job/job.h"
#include "coordinator/training/advice.h"

namespace halfstep::coordinator {
namespace {

bool HadSamples(const worker::v1::Trained& trained) {
  return trained.scores().tokens() > 0 || trained.worked() || trained.has_fault();
}

Status FailureOf(const Training::Judgement& judgement) {
  const v1::AttemptEvent& attempt = judgement.attempt;
  return Error(StatusCode::kAborted, "step {} {}, at loss scale {}: {}: {}, in {}; {}",
               attempt.step(), judgement.gives_up, ScaleText(attempt.loss_scale()),
               WordFor(attempt.cause()), FaultText(attempt), SamplesText(attempt.batch(), 3),
               attempt.advice());
}

// Why a drill that was due had no effect that can be found, if it had none.
std::optional<std::string> WhyIdle(const v1::Drill& drill, Reports reports, bool has_checks) {
  if (drill.fault() != "corrupt_replica") {
    if (drill.rank() < std::ssize(reports) && HadSamples(reports[drill.rank()].trained()))
      return std::nullopt;
    return fmt::format("did not fire, since rank {} had no samples", drill.rank());
  }
  if (drill.rank() >= std::ssize(reports))
    return fmt::format("did not fire, since there was no rank {}", drill.rank());
  if (!has_checks)
    return "did not fire, since one replica has no other to differ from, and "
           "workers.compare_every_steps is not 1";
  return std::nullopt;
}

StepMetrics SumEffort(Reports reports, const std::vector<Crew::Member>& members) {
  const auto sane = [](double value) { return std::isfinite(value) && value > 0 ? value : 0; };
  const auto ranks = static_cast<double>(reports.size());
  StepMetrics meter;
  worker::v1::StepTimings& sum = meter.timings;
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
  meter.straggler = members[slowest - passes.begin()].name;
  meter.lag_seconds = *slowest;
  const auto median = passes.begin() + (std::ssize(passes) - 1) / 2;
  std::ranges::nth_element(passes, median);
  meter.lag_seconds -= *median;
  return meter;
}

}  // namespace

void Job::OnTrained(Context& context, const Crew::Outcome& outcome) {
  Training::Judgement judgement = training_->Judge(outcome.reports);
  NoteAttempt(context, outcome, judgement);
  const v1::AttemptEvent& attempt = judgement.attempt;
  for (const v1::Drill& drill : outcome.plan.train().drills()) {
    if (const std::optional<std::string> why =
            WhyIdle(drill, outcome.reports,
                    members().front().role.dp_size > 1 || ChecksEveryUpdate(spec())))
      Warn(context, fmt::format("the drill at attempt {} {}", attempt.attempt(), *why));
  }
  if (attempt.verdict() == v1::VERDICT_APPLY) {
    *progress_record_.mutable_update() = judgement.decision;
    progress_record_.clear_digest();
    if (owes_expiry_) ExpireCheckpoints(context);
  }
  Mark(context, outcome.plan.id());
  crew_.Decide(std::move(judgement.decision));

  StepMetrics meter = SumEffort(outcome.reports, members());
  meter.job_id = view().id();
  meter.applied = attempt.verdict() == v1::VERDICT_APPLY;
  context.effects.emplace_back(std::move(meter));
  speedometer_.Observe(attempt, training_->total_steps() - step(), *job().mutable_progress());
  generations_without_a_step_ = stalls_ = 0;
  // A fault that no scale explains may be one replica's doing, and must not cost a batch if it is.
  suspects_replicas_ = attempt.has_advice() && !judgement.scale_helps;
  if (attempt.verdict() == v1::VERDICT_FAIL) {
    const v1::Recovery recovery = SuggestRecovery(spec(), attempt, ledger_.steps(),
                                                  progress_record_.state().trouble().first_step());
    record_.set_doubts_weights(judgement.doubts_weights);
    if (attempt.cause() == v1::CAUSE_NON_FINITE_WEIGHT) ForgetReplicas(context);
    return End(context, v1::JOB_STATE_FAILED, FailureOf(judgement), &recovery);
  }
  if (judgement.micro_size || judgement.recomputes) return SaveMemory(context, judgement);
  if (judgement.changed_setbacks) Save(context);
}

void Job::NoteAttempt(Context& context, const Crew::Outcome& outcome,
                      Training::Judgement& judgement) {
  v1::AttemptEvent& attempt = judgement.attempt;
  double busy_seconds = 0;
  for (const worker::v1::Report& report : outcome.reports) busy_seconds += report.busy_seconds();
  attempt.set_seconds(absl::ToDoubleSeconds(outcome.elapsed));
  attempt.set_barrier_seconds(std::max(0.0, attempt.seconds() - busy_seconds / attempt.workers()));
  if (attempt.has_rank()) attempt.set_worker(members()[attempt.rank()].name);
  if (judgement.blames_worker && attempt.has_advice() &&
      attempt.cause() != v1::CAUSE_OUT_OF_MEMORY) {
    attempt.set_advice(
        fmt::format("the fault stayed with {0} when its samples went to another worker; replace "
                    "it, or keep it out with `halfstep workers --cordon {0}`",
                    attempt.worker()));
  }
  progress_record_.clear_events();
  v1::Event line;
  *line.mutable_attempt() = attempt;
  *progress_record_.add_events() = Note(context, line);
  if (judgement.statistics) {
    *line.mutable_statistics() = *std::move(judgement.statistics);
    *progress_record_.add_events() = Note(context, line);
  }
}

void Job::SaveMemory(Context& context, const Training::Judgement& judgement) {
  v1::JobSpec& own = *job().mutable_spec();
  if (judgement.micro_size) own.mutable_batch()->set_micro_size(*judgement.micro_size);
  if (judgement.recomputes) own.mutable_model()->set_recompute(true);
  Warn(context, fmt::format("{} from here on, to save memory",
                            judgement.recomputes
                                ? "model.recompute is on"
                                : fmt::format("batch.micro_size is {}", *judgement.micro_size)));
  Save(context);
}

void Job::WarnOfDrillsLeft(Context& context) {
  const int64_t last = progress_record_.state().attempt();
  std::set<int64_t> planned;
  for (const v1::Drill& drill : spec().drills())
    planned.insert(drill.attempts().begin(), drill.attempts().end());
  const auto next = planned.upper_bound(last);
  if (next == planned.end()) return;
  Warn(context,
       fmt::format("the drills from attempt {} on did not fire, since the job ended at attempt {}",
                   *next, last));
}

void Job::RollBack(Context& context) {
  v1::Event event;
  *event.mutable_rollback() = training_->RollBack(ledger_.steps());
  if (!progress_record_.events().empty())
    event.mutable_rollback()->set_reason(FaultText(progress_record_.events(0).attempt()));
  Note(context, std::move(event));
  ForgetReplicas(context);
}

}  // namespace halfstep::coordinator
