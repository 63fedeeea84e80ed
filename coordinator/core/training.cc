#include "coordinator/core/training.h"

#include <algorithm>
#include <cmath>

#include "common/job/bleu.h"
#include "common/job/spec.h"
#include "common/text.h"
#include "coordinator/core/advice.h"
#include "coordinator/core/schedule.h"

namespace halfstep::coordinator {
namespace {

// Enough for strides to cross the whole range of scales.
constexpr int kMostUnderflowRetries = 10;

void Add(const v1::Scores& scores, v1::Scores& total) {
  total.set_loss_sum(total.loss_sum() + scores.loss_sum());
  total.set_correct(total.correct() + scores.correct());
  total.set_tokens(total.tokens() + scores.tokens());
  if (!scores.has_words()) return;
  AddCounts(scores.words(), *total.mutable_words());
  AddCounts(scores.subwords(), *total.mutable_subwords());
}

template <typename Event>
void SetMeans(const v1::Scores& total, Event& event) {
  const auto tokens = static_cast<double>(total.tokens());
  event.set_tokens(total.tokens());
  event.set_loss(total.loss_sum() / tokens);
  event.set_accuracy(static_cast<double>(total.correct()) / tokens);
}

void Blame(v1::Cause cause, const std::string& tensor, int rank, double magnitude,
           v1::AttemptEvent& attempt) {
  attempt.set_cause(cause);
  if (!tensor.empty()) attempt.set_tensor(tensor);
  attempt.set_rank(rank);
  if (std::isfinite(magnitude)) attempt.set_magnitude(magnitude);
}

// As torch.nn.utils.clip_grad_norm_.
double ClipFactor(double limit, double norm) {
  return limit > 0 ? std::min(1.0, limit / (norm + 1e-6)) : 1;
}

}  // namespace

Training::Training(const v1::JobSpec& spec, v1::Setbacks& setbacks, v1::TrainingState state)
    : spec_(spec),
      scaler_(spec.loss_scale()),
      wire_scaler_(WireScaleSpec()),
      state_(std::move(state)),
      ladder_(state_, setbacks),
      total_steps_(spec.steps()) {}

Training::Training(const v1::JobSpec& spec, v1::Setbacks& setbacks, const v1::Manifest* checkpoint,
                   int64_t highest_attempt)
    : Training(spec, setbacks, checkpoint != nullptr ? checkpoint->state() : v1::TrainingState()) {
  // Someone who changes the policy or its start wants that scale, not the old one.
  const auto start = [](const v1::LossScaleSpec& scale) {
    return std::tuple(scale.policy(), scale.initial(), scale.multiplies());
  };
  const bool same_start =
      checkpoint != nullptr && start(checkpoint->spec().loss_scale()) == start(spec.loss_scale());
  *state_.mutable_scaler() = same_start ? scaler_.Adopt(state_.scaler()) : scaler_.Initial();
  if (!state_.has_wire_scaler()) *state_.mutable_wire_scaler() = wire_scaler_.Initial();
  state_.set_attempt(std::max(state_.attempt(), highest_attempt));
  if (checkpoint != nullptr && checkpoint->spec().validate().metric() != spec.validate().metric()) {
    state_.clear_best_score();
    state_.clear_stale_validations();
  }
  ladder_.OnBatchDone();
}

template <typename Section>
bool Training::Due(const Section& section, int64_t since) const {
  const auto ticks = [&](int64_t step) {
    const double in_epochs = static_cast<double>(step) * section.per_epoch() / steps_per_epoch_;
    return std::pair(section.every_steps() > 0 ? step / section.every_steps() : 0,
                     std::floor(in_epochs * (1 + 1e-14)));
  };
  return state_.step() > since && (complete() || ticks(state_.step()) != ticks(since));
}

bool Training::out_of_patience() const {
  return spec_.validate().has_patience() &&
         state_.stale_validations() >= spec_.validate().patience();
}

bool Training::validation_owed() const {
  return Validates(spec_) &&
         Due(spec_.validate(), std::max(state_.validated_step(), state_.step() - 1));
}

bool Training::sample_owed() const {
  return spec_.has_sample() &&
         Due(spec_.sample(), std::max(state_.sampled_step(), state_.step() - 1));
}

bool Training::averaged_validation_owed() const {
  return Validates(spec_) && state_.averaged_step() != state_.step();
}

bool Training::checkpoint_due(int64_t since) const { return Due(spec_.checkpoint(), since); }

Status Training::UseData(const v1::Formed& formed) {
  if (state_.data_fingerprint().empty()) {
    state_.set_data_fingerprint(formed.data_fingerprint());
    state_.set_frozen_fingerprint(formed.frozen_fingerprint());
  }
  if (state_.data_fingerprint() != formed.data_fingerprint()) {
    return Invalid(
        "data.train is not the text that the job began with, or its tokenizer is another (the "
        "checksum is {}, not {}); give every worker that text, or use a new folder",
        formed.data_fingerprint(), state_.data_fingerprint());
  }
  if (state_.frozen_fingerprint() != formed.frozen_fingerprint()) {
    return Invalid(
        "model.pretrained does not have the frozen weights that the job began with; give every "
        "worker that model, or use a new folder");
  }
  steps_per_epoch_ =
      static_cast<double>(std::max<int64_t>(1, formed.samples())) / spec_.batch().size();
  if (!spec_.has_epochs()) return OkStatus();
  // The allowance keeps 1.1 epochs of 10 batches from rounding up to 12.
  const double steps = spec_.epochs() * steps_per_epoch_ * (1 - 1e-14);
  total_steps_ = static_cast<int64_t>(std::clamp(std::ceil(steps), 1.0, 0x1p62));
  if (total_steps_ >= state_.step()) return OkStatus();
  return Invalid(
      "epochs is {}, which comes to {} steps, but the checkpoint is at step {}; raise it, or use a "
      "new folder",
      spec_.epochs(), total_steps_, state_.step());
}

// Planning.

const Recipe& Training::NextRecipe() const {
  const bool in_fp32 =
      state_.step() < spec_.precision().fp32_warmup_steps() || ladder_.remedy() == v1::REMEDY_FP32;
  return in_fp32 ? kFp32Recipe : *FindRecipe(spec_.precision().recipe());
}

// FP16 gradients go on the wire as they are, under the loss scale.
bool Training::ScalesWire() const {
  return FindRow(kWireFormats, spec_.precision().reduce())->dtype == DType::kF16 &&
         NextRecipe().masters != DType::kF16;
}

v1::TrainTask Training::NextAttempt() const {
  const Recipe& recipe = NextRecipe();
  v1::TrainTask task;
  task.set_step(state_.step() + 1);
  task.set_attempt(state_.attempt() + 1);
  task.set_recipe(std::string(recipe.name));
  task.set_loss_scale(recipe.scales_loss() ? state_.scaler().scale() : 1);
  task.set_scales_sum(recipe.scales_loss() && spec_.loss_scale().multiplies() == "sum");
  task.set_wire_scale(ScalesWire() ? state_.wire_scaler().scale() : 1);
  task.set_first_sample(state_.cursor());
  task.set_samples(spec_.batch().size());
  task.set_micro_size(spec_.batch().micro_size());
  task.set_rotation(ladder_.remedy() == v1::REMEDY_UNSPECIFIED ? 0 : 1);
  task.set_recompute(spec_.model().recompute());
  task.set_wants_peak(recipe.scales_loss() && scaler_.follows_peak());
  const int64_t interval = spec_.statistics().every_steps();
  // What FP32 has room for says nothing of the job's own types.
  task.set_wants_segments(recipe.name == spec_.precision().recipe() && interval > 0 &&
                          (task.step() == 1 || task.step() % interval == 0));
  for (const v1::Drill& drill : spec_.drills()) {
    if (std::ranges::find(drill.attempts(), task.attempt()) == drill.attempts().end()) continue;
    v1::Drill& due = *task.add_drills();
    due.set_fault(drill.fault());
    due.set_rank(drill.rank());
  }
  return task;
}

v1::EvaluateTask Training::NextValidation() const {
  const Recipe& own = *FindRecipe(spec_.precision().recipe());
  v1::EvaluateTask task;
  task.set_recipe(
      std::string((state_.stepped_in_fp32() && own.can_fall_back() ? kFp32Recipe : own).name));
  task.set_micro_size(spec_.batch().micro_size());
  return task;
}

v1::SampleTask Training::NextSample() const {
  v1::SampleTask task;
  task.set_recipe(NextValidation().recipe());
  return task;
}

// Judging.

Training::Judgement Training::Judge(Reports reports) {
  const v1::TrainTask task = NextAttempt();
  Judgement judgement;
  v1::AttemptEvent& attempt = judgement.attempt;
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
  v1::Scores total;
  for (const v1::Report& report : reports) {
    Add(report.trained().scores(), total);
    if (!std::isfinite(report.trained().grad_norm()))
      attempt.set_grad_norm(report.trained().grad_norm());
  }
  SetMeans(total, attempt);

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
  *judgement.decision.mutable_task() = reports.front().task();
  MoveOn(task, judgement);
  return judgement;
}

v1::Verdict Training::Accept(Reports reports, Judgement& judgement) {
  v1::AttemptEvent& attempt = judgement.attempt;
  const Peak stored = StoredPeak(reports);
  const Peak wire = WirePeak(reports);
  v1::ScalerState next = state_.scaler();
  v1::ScalerState next_wire = state_.wire_scaler();
  if (NextRecipe().scales_loss()) next = scaler_.Next(next, {.peak = stored.value}).state;
  if (attempt.has_wire_scale())
    next_wire = wire_scaler_.Next(next_wire, {.peak = wire.value}).state;

  // To apply a gradient that was mostly flushed would lose its batch as surely as to skip it.
  const auto starved = [&](const Peak& peak, const v1::ScalerState& used,
                           const v1::ScalerState& better) {
    return peak.value < kLeastUsefulPeak && better.scale() > used.scale() &&
           state_.underflow_retries() < kMostUnderflowRetries;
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
  const v1::Fault& fault = diagnosis.fault;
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
  if (state_.stalled_attempts() < kMostStalledAttempts) return v1::VERDICT_SKIP;
  judgement.gives_up = fmt::format("failed on {} batches in a row", kMostStalledAttempts);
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
  const Ladder::Rung rung =
      ladder_.Climb(diagnosis, spec_.batch().size(), NextRecipe().can_fall_back());
  judgement.changed_setbacks = state_.trouble().lost_batches() > lost;
  if (rung == Ladder::Rung::kRollBack && !ladder_.may_roll_back()) {
    judgement.gives_up = fmt::format("cannot be trained, even after {} rollbacks", kMostRollbacks);
    return v1::VERDICT_FAIL;
  }
  state_.mutable_trouble()->set_owes_rollback(rung == Ladder::Rung::kRollBack);
  return judgement.changed_setbacks ? v1::VERDICT_SKIP : v1::VERDICT_RETRY;
}

void Training::MoveOn(const v1::TrainTask& task, Judgement& judgement) {
  const v1::AttemptEvent& attempt = judgement.attempt;
  judgement.decision.set_verdict(attempt.verdict());
  if (attempt.verdict() == v1::VERDICT_RETRY) return;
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

v1::ValidationEvent Training::Validate(Reports reports, int averaged) {
  v1::Scores total;
  for (const v1::Report& report : reports) Add(report.evaluated(), total);
  v1::ValidationEvent validation;
  validation.set_step(state_.step());
  SetMeans(total, validation);
  validation.set_perplexity(std::exp(validation.loss()));
  if (total.has_words()) {
    validation.set_bleu(Bleu(total.words()));
    validation.set_subword_bleu(Bleu(total.subwords()));
  }
  if (averaged > 0) {
    validation.set_averaged(averaged);
    state_.set_averaged_step(state_.step());
    return validation;
  }
  state_.set_validated_step(state_.step());
  state_.clear_validation_loss();
  if (std::isfinite(validation.loss())) state_.set_validation_loss(validation.loss());
  if (spec_.validate().has_patience()) TrackBest(validation);
  return validation;
}

void Training::TrackBest(v1::ValidationEvent& validation) {
  const bool by_bleu = spec_.validate().metric() == "bleu";
  const double score = by_bleu ? validation.bleu() : validation.loss();
  const bool beats = !state_.has_best_score() ||
                     (by_bleu ? score > state_.best_score() : score < state_.best_score());
  const bool is_best = beats && std::isfinite(score);
  if (is_best) state_.set_best_score(score);
  state_.set_stale_validations(is_best ? 0 : state_.stale_validations() + 1);
  if (out_of_patience()) validation.set_stops(true);
}

v1::SampleEvent Training::Sample(Reports reports) {
  constexpr size_t kMostBytes = 8 << 10;
  const v1::Generated& generated = reports.front().generated();
  v1::SampleEvent sample;
  sample.set_step(state_.step());
  for (int i = 0; i < std::min(generated.texts_size(), spec_.sample().prompts_size()); ++i) {
    v1::Answer& answer = *sample.add_answers();
    answer.set_prompt(Abridge(spec_.sample().prompts(i), kMostBytes));
    answer.set_text(Abridge(generated.texts(i), kMostBytes));
  }
  state_.set_sampled_step(state_.step());
  return sample;
}

}  // namespace halfstep::coordinator
