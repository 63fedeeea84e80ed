// How a Training judges an attempt.

#include <algorithm>
#include <cmath>

#include "common/spec/spec.h"
#include "coordinator/training/advice.h"
#include "coordinator/training/learning_rate.h"
#include "coordinator/training/training.h"

namespace halfstep::coordinator {
namespace {

// Enough for strides to cross the whole range of scales.
constexpr int kMaxUnderflowRetries = 10;

void Blame(v1::Cause cause, const std::string& tensor, int rank, double magnitude,
           v1::AttemptEvent& attempt) {
  attempt.set_cause(cause);
  if (!tensor.empty()) attempt.set_tensor(tensor);
  attempt.set_rank(rank);
  if (std::isfinite(magnitude)) attempt.set_magnitude(magnitude);
}

bool IsFaultOfWeights(v1::Cause cause) {
  return cause == v1::CAUSE_FORWARD_NAN || cause == v1::CAUSE_FORWARD_OVERFLOW ||
         cause == v1::CAUSE_NON_FINITE_WEIGHT || cause == v1::CAUSE_WEIGHT_TOO_LARGE;
}

// As torch.nn.utils.clip_grad_norm_.
double ClipFactor(double limit, double norm) {
  return limit > 0 ? std::min(1.0, limit / (norm + 1e-6)) : 1;
}

}  // namespace

v1::AttemptEvent Training::Describe(const worker::v1::TrainTask& task, Reports reports) const {
  v1::AttemptEvent attempt;
  attempt.set_step(task.step());
  attempt.set_attempt(task.attempt());
  attempt.set_loss_scale(task.loss_scale());
  attempt.set_lr(LearningRate(spec_, task.step(), total_steps_));
  attempt.set_workers(static_cast<int32_t>(reports.size()));
  attempt.set_grad_norm(reports.front().trained().grad_norm());
  if (!task.drills().empty()) attempt.set_drill(true);
  if (task.recipe() != spec_.precision().recipe()) attempt.set_recipe(task.recipe());
  if (ScalesWire() && reports.front().trained().has_wire_peak())
    attempt.set_wire_scale(task.wire_scale());
  for (const worker::v1::Report& report : reports) {
    if (!std::isfinite(report.trained().grad_norm()))
      attempt.set_grad_norm(report.trained().grad_norm());
  }
  SetMeans(SumScores(reports), attempt);
  return attempt;
}

Training::Judgement Training::Judge(Reports reports) {
  const worker::v1::TrainTask task = NextAttempt();
  Judgement judgement;
  judgement.attempt = Describe(task, reports);
  v1::AttemptEvent& attempt = judgement.attempt;
  state_.set_attempt(task.attempt());
  const std::optional<Diagnosis> diagnosis = Diagnose(reports, ScalesWire());
  judgement.blames_worker = diagnosis && ladder_.BlamesWorker(*diagnosis);
  attempt.set_verdict(diagnosis ? Reject(reports, *diagnosis, judgement)
                                : Accept(reports, judgement));
  if (attempt.verdict() == v1::VERDICT_APPLY) {
    judgement.statistics = GatherStatistics(reports, attempt);
  } else {
    attempt.mutable_batch()->set_first(task.first_sample());
    attempt.mutable_batch()->set_count(task.samples());
    const std::string advice = Advise(spec_, attempt, judgement.scale_helps);
    if (!advice.empty()) attempt.set_advice(advice);
    if (!advice.empty() && diagnosis)
      *attempt.mutable_batch()->mutable_involved() = diagnosis->fault.involved();
  }
  judgement.doubts_weights |= attempt.verdict() == v1::VERDICT_FAIL &&
                              IsFaultOfWeights(attempt.cause()) && !attempt.drill();
  *judgement.decision.mutable_task() = reports.front().task();
  MoveOn(task, judgement);
  return judgement;
}

v1::Verdict Training::Accept(Reports reports, Judgement& judgement) {
  v1::AttemptEvent& attempt = judgement.attempt;
  const Peak stored = StoredPeak(reports);
  const Peak wire = WirePeak(reports);
  store::v1::ScalerState next = state_.scaler();
  store::v1::ScalerState next_wire = state_.wire_scaler();
  if (NextRecipe().scales_loss()) next = scaler_.Next(next, {.peak = stored.value}).state;
  if (attempt.has_wire_scale())
    next_wire = wire_scaler_.Next(next_wire, {.peak = wire.value}).state;

  // To apply a gradient that was mostly flushed would lose its batch as surely as to skip it.
  const auto starved = [&](const Peak& peak, const store::v1::ScalerState& used,
                           const store::v1::ScalerState& better) {
    return peak.value < kMinUsefulPeak && better.scale() > used.scale() &&
           state_.underflow_retries() < kMaxUnderflowRetries;
  };
  if (scaler_.follows_peak() && starved(stored, state_.scaler(), next)) {
    Blame(v1::CAUSE_GRADIENT_UNDERFLOW, reports[stored.rank].trained().peak_tensor(), stored.rank,
          stored.value, attempt);
    next_wire = state_.wire_scaler();
  } else if (starved(wire, state_.wire_scaler(), next_wire)) {
    Blame(v1::CAUSE_WIRE_UNDERFLOW, reports[wire.rank].trained().peak_parameter(), wire.rank,
          wire.value, attempt);
    next = state_.scaler();
  }
  *state_.mutable_scaler() = next;
  *state_.mutable_wire_scaler() = next_wire;
  if (!attempt.has_cause()) return v1::VERDICT_APPLY;
  state_.set_underflow_retries(state_.underflow_retries() + 1);
  return v1::VERDICT_RETRY;
}

v1::Verdict Training::Reject(Reports reports, const Diagnosis& diagnosis, Judgement& judgement) {
  const worker::v1::Fault& fault = diagnosis.fault;
  Blame(fault.cause(), fault.tensor(), diagnosis.rank, fault.magnitude(), judgement.attempt);
  if (!fault.detail().empty()) judgement.attempt.set_detail(fault.detail());
  if (fault.cause() == v1::CAUSE_OUT_OF_MEMORY) return Shrink(judgement);
  if (fault.cause() == v1::CAUSE_REDUCE_MISMATCH) {
    judgement.gives_up = "failed precision.reduce_check";
    return v1::VERDICT_FAIL;
  }
  if (fault.cause() == v1::CAUSE_WIRE_OVERFLOW && ScalesWire()) {
    const LossScaler::Move move =
        wire_scaler_.Next(state_.wire_scaler(), {true, WirePeak(reports).value});
    *state_.mutable_wire_scaler() = move.state;
    judgement.scale_helps = move.helps;
    if (move.helps) return v1::VERDICT_RETRY;
  } else if (fault.cause() == v1::CAUSE_NON_FINITE_WEIGHT && !scaler_.follows_peak()) {
    judgement.gives_up = "cannot be trained";
    return v1::VERDICT_FAIL;
  } else if (NextRecipe().scales_loss() &&
             (fault.cause() == v1::CAUSE_GRADIENT_OVERFLOW || !scaler_.follows_peak())) {
    // The policies that count overflows cannot tell them from other faults, as their originals
    // cannot.
    const LossScaler::Move move = scaler_.Next(state_.scaler(), {true, StoredPeak(reports).value});
    if (move.gives_up) {
      judgement.gives_up = "took the loss scale to loss_scale.min";
      return v1::VERDICT_FAIL;
    }
    *state_.mutable_scaler() = move.state;
    judgement.scale_helps = move.helps;
    if (move.helps)
      return spec_.loss_scale().on_overflow() == "retry" ? v1::VERDICT_RETRY : v1::VERDICT_SKIP;
  }
  if (scaler_.follows_peak()) return Escalate(diagnosis, judgement);
  // At an unchanged scale the same samples would give the same bits.
  state_.set_stalled_attempts(state_.stalled_attempts() + 1);
  if (state_.stalled_attempts() < kMaxStalledAttempts) return v1::VERDICT_SKIP;
  judgement.gives_up = fmt::format("failed on {} batches in a row", kMaxStalledAttempts);
  return v1::VERDICT_FAIL;
}

v1::Verdict Training::Shrink(Judgement& judgement) const {
  // Smaller micro-batches would regroup an exact sum, and so change its bits.
  if (spec_.batch().micro_size() > 1 && !SumsExactly(spec_)) {
    judgement.micro_size = (spec_.batch().micro_size() + 1) / 2;
  } else if (!spec_.model().has_recompute()) {
    judgement.recomputes = true;
  } else {
    judgement.gives_up = "does not fit";
    return v1::VERDICT_FAIL;
  }
  return v1::VERDICT_RETRY;
}

v1::Verdict Training::Escalate(const Diagnosis& diagnosis, Judgement& judgement) {
  const int lost = state_.trouble().lost_batches();
  const FaultPolicy::Rung rung =
      ladder_.Climb(diagnosis, spec_.batch().size(), NextRecipe().can_fall_back());
  judgement.changed_setbacks = state_.trouble().lost_batches() > lost;
  if (rung == FaultPolicy::Rung::kRollBack && !ladder_.may_roll_back()) {
    judgement.gives_up = fmt::format("cannot be trained, even after {} rollbacks", kMaxRollbacks);
    judgement.doubts_weights = true;
    return v1::VERDICT_FAIL;
  }
  state_.mutable_trouble()->set_owes_rollback(rung == FaultPolicy::Rung::kRollBack);
  return judgement.changed_setbacks ? v1::VERDICT_SKIP : v1::VERDICT_RETRY;
}

void Training::MoveOn(const worker::v1::TrainTask& task, Judgement& judgement) {
  const v1::AttemptEvent& attempt = judgement.attempt;
  judgement.decision.set_verdict(attempt.verdict());
  if (attempt.verdict() == v1::VERDICT_RETRY) return;
  if (attempt.verdict() == v1::VERDICT_FAIL) {
    // A job that resumes from here takes this batch again, and not at the scale that it gave up at.
    if (attempt.cause() != v1::CAUSE_OUT_OF_MEMORY && attempt.cause() != v1::CAUSE_REDUCE_MISMATCH)
      *state_.mutable_scaler() = scaler_.Initial();
    state_.set_stalled_attempts(0);
    return;
  }
  if (attempt.verdict() == v1::VERDICT_APPLY) {
    state_.set_step(task.step());
    state_.set_stalled_attempts(0);
    state_.set_stepped_in_fp32(attempt.has_recipe());
    judgement.decision.set_step(task.step());
    judgement.decision.set_lr(attempt.lr());
    judgement.decision.set_clip_factor(
        ClipFactor(spec_.optimizer().clip_norm(), attempt.grad_norm()));
  }
  state_.set_cursor(state_.cursor() + task.samples());
  state_.set_underflow_retries(0);
  ladder_.OnBatchDone();
}

}  // namespace halfstep::coordinator
