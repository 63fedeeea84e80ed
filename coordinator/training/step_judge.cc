#include "coordinator/training/step_judge.h"

#include <algorithm>
#include <cmath>

#include "common/spec/protocol.h"
#include "common/spec/spec.h"
#include "coordinator/training/advice.h"
#include "coordinator/training/fault_policy.h"
#include "coordinator/training/learning_rate.h"
#include "coordinator/training/loss_scaler.h"
#include "coordinator/training/scores.h"
#include "coordinator/training/step_planner.h"

namespace halfstep::coordinator {
namespace {

// Enough for strides to cross the whole range of scales.
constexpr int kMaxUnderflowRetries = 10;

bool IsFaultOfWeights(v1::Cause cause) {
  return cause == v1::CAUSE_FORWARD_NAN || cause == v1::CAUSE_FORWARD_OVERFLOW ||
         cause == v1::CAUSE_NON_FINITE_WEIGHT || cause == v1::CAUSE_WEIGHT_TOO_LARGE;
}

// As torch.nn.utils.clip_grad_norm_.
double ClipFactor(double limit, double norm) {
  return limit > 0 ? std::min(1.0, limit / (norm + 1e-6)) : 1;
}

// Builds one Judgement.
class StepJudge {
 public:
  StepJudge(const TrainingView& training, const store::v1::Setbacks& setbacks, Reports reports)
      : spec_(training.spec),
        setbacks_(setbacks),
        reports_(reports),
        task_(PlanAttempt(training)),
        recipe_(NextRecipe(training)),
        scales_wire_(ScalesWire(training)),
        scaler_(spec_.loss_scale()),
        result_{.state = training.state} {
    const worker::v1::Trained& first = reports.front().trained();
    attempt_.set_lr(spec_.script().has_scheduler()
                        ? first.lr()
                        : LearningRate(spec_, task_.step(), training.length.total_steps));
  }

  Judgement Judge(bool is_redealt) {
    Describe();
    state_.set_attempt(task_.attempt());
    std::optional<Diagnosis> diagnosis = Diagnose(reports_, scales_wire_);
    // The remedy for a fault may deal the shares just as the audit did, and so clear no worker.
    if (diagnosis && is_redealt) diagnosis->alone = false;
    result_.blames_worker = diagnosis && BlamesWorker(state_, *diagnosis);
    attempt_.set_verdict(diagnosis ? Reject(*diagnosis) : Accept());
    if (attempt_.verdict() == v1::VERDICT_APPLY) {
      result_.statistics = GatherStatistics(reports_, attempt_);
    } else {
      Explain(diagnosis ? diagnosis->fault : worker::v1::Fault());
    }
    result_.doubts_weights |= attempt_.verdict() == v1::VERDICT_FAIL &&
                              IsFaultOfWeights(attempt_.cause()) && !attempt_.drill();
    *result_.decision.mutable_task() = reports_.front().task();
    MoveOn();
    return std::move(result_);
  }

 private:
  // Fills in the part of the attempt's line that does not depend on its verdict.
  void Describe() {
    attempt_.set_step(task_.step());
    attempt_.set_attempt(task_.attempt());
    attempt_.set_loss_scale(task_.loss_scale());
    attempt_.set_workers(static_cast<int32_t>(reports_.size()));
    attempt_.set_grad_norm(reports_.front().trained().grad_norm());
    if (!task_.drills().empty()) attempt_.set_drill(true);
    if (task_.recipe() != spec_.precision().recipe()) attempt_.set_recipe(task_.recipe());
    if (scales_wire_ && reports_.front().trained().has_wire_peak())
      attempt_.set_wire_scale(task_.wire_scale());
    for (const worker::v1::Report& report : reports_) {
      if (!std::isfinite(report.trained().grad_norm()))
        attempt_.set_grad_norm(report.trained().grad_norm());
    }
    const Totals totals = TotalScores(reports_);
    ShowScores(spec_, totals, attempt_);
    if (!spec_.has_script()) return;
    auto& told = *result_.decision.mutable_totals();
    told["loss"] = totals.loss;
    for (const auto& [name, value] : totals.metrics) {
      if (std::ssize(told) <= kMaxNamedSums) told[name] = value;
    }
  }

  void Blame(v1::Cause cause, const std::string& tensor, int rank, double magnitude) {
    attempt_.set_cause(cause);
    if (!tensor.empty()) attempt_.set_tensor(tensor);
    attempt_.set_rank(rank);
    if (std::isfinite(magnitude)) attempt_.set_magnitude(magnitude);
  }

  // Adds the batch and the advice to an attempt that is not applied.
  void Explain(const worker::v1::Fault& fault) {
    attempt_.mutable_batch()->set_first(task_.first_sample());
    attempt_.mutable_batch()->set_count(task_.samples());
    result_.memory_settings.assign(fault.settings().begin(), fault.settings().end());
    const std::string advice = Advise(spec_, attempt_, result_.scale_helps, fault.advice());
    if (advice.empty()) return;
    attempt_.set_advice(advice);
    *attempt_.mutable_batch()->mutable_involved() = fault.involved();
  }

  // The verdict on an attempt in which no rank had a fault.
  v1::Verdict Accept() {
    const Peak stored = StoredPeak(reports_);
    const Peak wire = WirePeak(reports_);
    store::v1::ScalerState next = state_.scaler();
    store::v1::ScalerState next_wire = state_.wire_scaler();
    // A gradient that would be zero at any scale says nothing of the scale.
    const bool has_evidence =
        !scaler_.follows_peak() || std::ranges::any_of(reports_, [](const auto& report) {
          return report.trained().has_stored_peak();
        });
    if (recipe_.scales_loss() && has_evidence)
      next = scaler_.Next(next, {.peak = stored.value}).state;
    if (attempt_.has_wire_scale())
      next_wire = wire_scaler_.Next(next_wire, {.peak = wire.value}).state;

    // To apply a gradient that was mostly flushed would lose its batch as surely as to skip it.
    const auto starved = [&](const Peak& peak, const store::v1::ScalerState& used,
                             const store::v1::ScalerState& better) {
      return peak.value < kMinUsefulPeak && better.scale() > used.scale() &&
             state_.underflow_retries() < kMaxUnderflowRetries;
    };
    if (scaler_.follows_peak() && starved(stored, state_.scaler(), next)) {
      Blame(v1::CAUSE_GRADIENT_UNDERFLOW, reports_[stored.rank].trained().peak_tensor(),
            stored.rank, stored.value);
      next_wire = state_.wire_scaler();
    } else if (starved(wire, state_.wire_scaler(), next_wire)) {
      Blame(v1::CAUSE_WIRE_UNDERFLOW, reports_[wire.rank].trained().peak_parameter(), wire.rank,
            wire.value);
      next = state_.scaler();
    }
    *state_.mutable_scaler() = next;
    *state_.mutable_wire_scaler() = next_wire;
    if (!attempt_.has_cause()) return JudgeSpike();
    state_.set_underflow_retries(state_.underflow_retries() + 1);
    return v1::VERDICT_RETRY;
  }

  // The verdict on an attempt whose gradient is fit to be applied, unless it is a spike.
  v1::Verdict JudgeSpike() {
    result_.spikes = WatchForSpikes(spec_, setbacks_, attempt_, state_);
    if (!result_.spikes.skips && !result_.spikes.gives_up) return v1::VERDICT_APPLY;
    attempt_.set_cause(v1::CAUSE_SPIKE);
    if (result_.spikes.skips) return v1::VERDICT_SKIP;
    return Fail(fmt::format("diverges, even after {} rollbacks", kMaxSpikeRollbacks));
  }

  v1::Verdict Fail(std::string why) {
    result_.gives_up = std::move(why);
    return v1::VERDICT_FAIL;
  }

  // The verdict on an attempt with a fault.
  v1::Verdict Reject(const Diagnosis& diagnosis) {
    const worker::v1::Fault& fault = diagnosis.fault;
    Blame(fault.cause(), fault.tensor(), diagnosis.rank, fault.magnitude());
    if (!fault.detail().empty()) attempt_.set_detail(fault.detail());
    if (fault.cause() == v1::CAUSE_OUT_OF_MEMORY) return Shrink();
    if (fault.cause() == v1::CAUSE_REDUCE_MISMATCH) return Fail("failed precision.reduce_check");
    if (fault.cause() == v1::CAUSE_WIRE_OVERFLOW && scales_wire_) {
      const LossScaler::Move move =
          wire_scaler_.Next(state_.wire_scaler(), {true, WirePeak(reports_).value});
      *state_.mutable_wire_scaler() = move.state;
      result_.scale_helps = move.helps;
      if (move.helps) return v1::VERDICT_RETRY;
    } else if (fault.cause() == v1::CAUSE_NON_FINITE_WEIGHT && !scaler_.follows_peak()) {
      return Fail("cannot be trained");
    } else if (recipe_.scales_loss() &&
               (fault.cause() == v1::CAUSE_GRADIENT_OVERFLOW || !scaler_.follows_peak())) {
      // The policies that count overflows cannot tell them from other faults, as their originals
      // cannot.
      const LossScaler::Move move =
          scaler_.Next(state_.scaler(), {true, StoredPeak(reports_).value});
      if (move.gives_up) return Fail("took the loss scale to loss_scale.min");
      *state_.mutable_scaler() = move.state;
      result_.scale_helps = move.helps;
      if (move.helps)
        return spec_.loss_scale().on_overflow() == "retry" ? v1::VERDICT_RETRY : v1::VERDICT_SKIP;
    }
    if (scaler_.follows_peak()) return Escalate(diagnosis);
    // At an unchanged scale the same samples would give the same bits.
    state_.set_stalled_attempts(state_.stalled_attempts() + 1);
    if (state_.stalled_attempts() < kMaxStalledAttempts) return v1::VERDICT_SKIP;
    return Fail(fmt::format("failed on {} batches in a row", kMaxStalledAttempts));
  }

  // The verdict on an attempt that ran out of memory.
  v1::Verdict Shrink() {
    // Smaller micro-batches would regroup an exact sum, and so change its bits.
    if (spec_.batch().micro_size() > 1 && !SumsExactly(spec_)) {
      result_.micro_size = (spec_.batch().micro_size() + 1) / 2;
    } else if (!spec_.model().has_recompute()) {
      result_.recomputes = true;
    } else {
      return Fail("does not fit");
    }
    return v1::VERDICT_RETRY;
  }

  // The verdict on a fault that no scale can cure.
  v1::Verdict Escalate(const Diagnosis& diagnosis) {
    const Escalation next = ChooseRemedy(diagnosis, recipe_.can_fall_back(), state_);
    if (next.passes_over) {
      result_.passed_over.emplace().set_first(task_.first_sample());
      result_.passed_over->set_count(task_.samples());
    }
    if (next.rolls_back && setbacks_.rollbacks() >= kMaxRollbacks) {
      result_.doubts_weights = true;
      return Fail(fmt::format("cannot be trained, even after {} rollbacks", kMaxRollbacks));
    }
    state_.mutable_trouble()->set_owes_rollback(next.rolls_back);
    return next.passes_over ? v1::VERDICT_SKIP : v1::VERDICT_RETRY;
  }

  // Moves the step and the cursor as the verdict says, and fills in the decision.
  void MoveOn() {
    worker::v1::Decision& decision = result_.decision;
    decision.set_verdict(attempt_.verdict());
    if (attempt_.verdict() == v1::VERDICT_RETRY) return;
    if (attempt_.verdict() == v1::VERDICT_FAIL) {
      // A job that resumes from here takes this batch again, and not at the scale that it gave up
      // at.
      if (attempt_.cause() != v1::CAUSE_OUT_OF_MEMORY &&
          attempt_.cause() != v1::CAUSE_REDUCE_MISMATCH)
        *state_.mutable_scaler() = scaler_.Initial();
      state_.set_stalled_attempts(0);
      return;
    }
    if (attempt_.verdict() == v1::VERDICT_APPLY) {
      state_.set_step(task_.step());
      state_.set_stalled_attempts(0);
      state_.set_stepped_in_fp32(attempt_.has_recipe());
      decision.set_step(task_.step());
      decision.set_lr(attempt_.lr());
      decision.set_clip_factor(ClipFactor(spec_.optimizer().clip_norm(), attempt_.grad_norm()));
    }
    state_.set_cursor(state_.cursor() + task_.samples());
    state_.set_underflow_retries(0);
    BeginBatch(setbacks_, state_);
  }

  const v1::JobSpec& spec_;
  const store::v1::Setbacks& setbacks_;
  const Reports reports_;
  const worker::v1::TrainTask task_;
  const Recipe& recipe_;
  const bool scales_wire_;
  const LossScaler scaler_;
  const LossScaler wire_scaler_{WireScaleSpec()};
  Judgement result_;
  store::v1::TrainingState& state_ = result_.state;
  v1::AttemptEvent& attempt_ = result_.attempt;
};

}  // namespace

Judgement JudgeAttempt(const TrainingView& training, const store::v1::Setbacks& setbacks,
                       Reports reports, bool is_redealt) {
  return StepJudge(training, setbacks, reports).Judge(is_redealt);
}

void RejectAsMiscalculated(const TrainingView& training, std::optional<int> rank, bool gives_up,
                           Judgement& judgement) {
  Judgement rejection{.state = training.state, .attempt = std::move(judgement.attempt)};
  v1::AttemptEvent& attempt = rejection.attempt;
  rejection.state.set_attempt(attempt.attempt());
  attempt.set_verdict(gives_up ? v1::VERDICT_FAIL : v1::VERDICT_RETRY);
  attempt.set_cause(v1::CAUSE_WRONG_ARITHMETIC);
  if (rank) attempt.set_rank(*rank);
  attempt.mutable_batch()->set_first(training.state.cursor());
  attempt.mutable_batch()->set_count(training.spec.batch().size());
  attempt.set_advice(Advise(training.spec, attempt, /*scale_helps=*/false, ""));
  *rejection.decision.mutable_task() = judgement.decision.task();
  rejection.decision.set_verdict(attempt.verdict());
  if (gives_up) rejection.gives_up = "has no gradient that can be trusted";
  judgement = std::move(rejection);
}

}  // namespace halfstep::coordinator
