// What a Training owes next, and what it makes of validations and samples.

#include "coordinator/training/training.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/spec/bleu.h"
#include "common/spec/spec.h"
#include "common/storage/folder.h"
#include "common/text.h"

namespace halfstep::coordinator {

namespace {

// Validation data is compared once a worker has read it, or by name if the checkpoint has no
// checksum of it.
bool MayValidateOnSameData(const store::v1::Manifest& checkpoint, const v1::JobSpec& spec) {
  return !checkpoint.state().valid_fingerprint().empty() ||
         std::ranges::equal(checkpoint.spec().data().valid(), spec.data().valid());
}

// Whether early stopping under `spec` can go on from a checkpoint's best score.
bool ScoresAlike(const store::v1::Manifest& checkpoint, const v1::JobSpec& spec) {
  const auto scoring = [](const v1::ValidateSpec& validate) {
    const bool by_bleu = validate.metric() == "bleu";
    return std::tuple(validate.has_patience(), by_bleu, by_bleu ? validate.beam_size() : 0,
                      by_bleu ? validate.length_penalty() : 0);
  };
  return scoring(checkpoint.spec().validate()) == scoring(spec.validate()) &&
         MayValidateOnSameData(checkpoint, spec);
}

}  // namespace

Training::Training(const v1::JobSpec& spec, store::v1::Setbacks& setbacks,
                   store::v1::TrainingState state)
    : spec_(spec),
      scaler_(spec.loss_scale()),
      wire_scaler_(WireScaleSpec()),
      state_(std::move(state)),
      ladder_(state_, setbacks),
      total_steps_(spec.steps()) {}

Training::Training(const v1::JobSpec& spec, store::v1::Setbacks& setbacks,
                   const store::v1::Manifest* checkpoint, int64_t highest_attempt)
    : Training(spec, setbacks,
               checkpoint != nullptr ? checkpoint->state() : store::v1::TrainingState()) {
  // Someone who changes the policy or its start wants that scale, not the old one.
  const auto start = [](const v1::LossScaleSpec& scale) {
    return std::tuple(scale.policy(), scale.initial(), scale.multiplies());
  };
  const bool same_start =
      checkpoint != nullptr && start(checkpoint->spec().loss_scale()) == start(spec.loss_scale());
  *state_.mutable_scaler() = same_start ? scaler_.Adopt(state_.scaler()) : scaler_.Initial();
  if (!state_.has_wire_scaler()) *state_.mutable_wire_scaler() = wire_scaler_.Initial();
  state_.set_attempt(std::max(state_.attempt(), highest_attempt));
  awaits_first_load_ = true;
  if (checkpoint == nullptr) {
    state_.set_data_rules(kDataRules);
    state_.set_model_rules(kModelRules);
  } else if (!ScoresAlike(*checkpoint, spec)) {
    ForgetBest();
  }
  ladder_.OnBatchDone();
}

template <typename Section>
bool Training::Due(const Section& section, int64_t since, int64_t step) const {
  const auto ticks = [&](int64_t steps) {
    const double in_epochs = static_cast<double>(steps) * section.per_epoch() / steps_per_epoch_;
    return std::pair(section.every_steps() > 0 ? steps / section.every_steps() : 0,
                     std::floor(in_epochs * (1 + 1e-14)));
  };
  return step > since && ((complete() && step == state_.step()) || ticks(step) != ticks(since));
}

bool Training::out_of_patience() const {
  return spec_.validate().has_patience() &&
         state_.stale_validations() >= spec_.validate().patience();
}

bool Training::validation_owed() const {
  return Validates(spec_) &&
         Due(spec_.validate(), std::max(state_.validated_step(), state_.step() - 1), state_.step());
}

bool Training::sample_owed() const {
  return spec_.has_sample() &&
         Due(spec_.sample(), std::max(state_.sampled_step(), state_.step() - 1), state_.step());
}

bool Training::averaged_validation_owed() const {
  return Validates(spec_) && state_.averaged_step() != state_.step();
}

bool Training::checkpoint_due(int64_t since) const {
  return Due(spec_.checkpoint(), since, state_.step()) ||
         (state_.step() > since && step_must_be_kept());
}

bool Training::IsScheduledCheckpoint(int64_t step) const {
  return Due(spec_.checkpoint(), step - 1, step);
}

bool Training::step_must_be_kept() const {
  return state_.best_step() == state_.step() ||
         (spec_.checkpoint().average_last() > 1 && IsScheduledCheckpoint(state_.step()));
}

void Training::AdoptDataRules(const worker::v1::Formed& formed, std::vector<std::string>& notes) {
  if (formed.data_rules_matter() && state_.data_fingerprint() != formed.data_fingerprint()) {
    state_.set_data_fingerprint(formed.data_fingerprint());
    notes.push_back(fmt::format(
        "data.train gives other tokens than it did under the release that began this job, which "
        "misread some data; from step {} on the job has the corrected reading",
        state_.step() + 1));
  }
  if (const std::string& kind = spec_.schedule().kind(); kind == "linear" || kind == "cosine") {
    notes.push_back(fmt::format(
        "the release that began this job ran the {} schedule one step ahead; from step {} on the "
        "job has the corrected rates",
        kind, state_.step() + 1));
  }
  state_.set_data_rules(kDataRules);
}

Status Training::CheckInputs(const worker::v1::Formed& formed) const {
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
  if (state_.config_fingerprint() != formed.config_fingerprint()) {
    return Invalid(
        "the config.json of model.pretrained describes another model than the job began with; give "
        "every worker the first one, or use a new folder");
  }
  if (state_.valid_fingerprint() != formed.valid_fingerprint()) {
    return Invalid(
        "data.valid is not the text that the job's other workers have; give every worker that "
        "text, or pause the job and resume it");
  }
  return OkStatus();
}

Status Training::UseData(const worker::v1::Formed& formed, std::vector<std::string>& notes) {
  if (state_.data_fingerprint().empty()) {
    state_.set_data_fingerprint(formed.data_fingerprint());
    state_.set_frozen_fingerprint(formed.frozen_fingerprint());
  }
  if (state_.data_rules() < kDataRules) AdoptDataRules(formed, notes);
  if (state_.config_fingerprint().empty())
    state_.set_config_fingerprint(formed.config_fingerprint());
  if (state_.valid_fingerprint().empty()) state_.set_valid_fingerprint(formed.valid_fingerprint());
  if (std::exchange(awaits_first_load_, false) &&
      state_.valid_fingerprint() != formed.valid_fingerprint()) {
    if (state_.has_best_score())
      notes.emplace_back("the validation data has changed, so the best score starts again");
    ForgetBest();
    state_.clear_validation_loss();
    state_.set_valid_fingerprint(formed.valid_fingerprint());
  }
  HS_RETURN_IF_ERROR(CheckInputs(formed));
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
  const bool in_fp32 = state_.step() < spec_.precision().fp32_warmup_steps() ||
                       ladder_.remedy() == store::v1::REMEDY_FP32;
  return in_fp32 ? kFp32Recipe : *FindRecipe(spec_.precision().recipe());
}

// FP16 gradients go on the wire as they are, under the loss scale.
bool Training::ScalesWire() const {
  return FindRow(kWireFormats, spec_.precision().reduce())->dtype == DType::kF16 &&
         NextRecipe().masters != DType::kF16;
}

worker::v1::TrainTask Training::NextAttempt() const {
  const Recipe& recipe = NextRecipe();
  worker::v1::TrainTask task;
  task.set_step(state_.step() + 1);
  task.set_attempt(state_.attempt() + 1);
  task.set_recipe(std::string(recipe.name));
  task.set_loss_scale(recipe.scales_loss() ? state_.scaler().scale() : 1);
  task.set_scales_sum(recipe.scales_loss() && spec_.loss_scale().multiplies() == "sum");
  task.set_wire_scale(ScalesWire() ? state_.wire_scaler().scale() : 1);
  task.set_first_sample(state_.cursor());
  task.set_samples(spec_.batch().size());
  task.set_micro_size(spec_.batch().micro_size());
  task.set_rotation(ladder_.remedy() == store::v1::REMEDY_UNSPECIFIED ? 0 : 1);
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

worker::v1::EvaluateTask Training::NextValidation() const {
  const Recipe& own = *FindRecipe(spec_.precision().recipe());
  worker::v1::EvaluateTask task;
  task.set_recipe(
      std::string((state_.stepped_in_fp32() && own.can_fall_back() ? kFp32Recipe : own).name));
  task.set_micro_size(spec_.batch().micro_size());
  return task;
}

worker::v1::SampleTask Training::NextSample() const {
  worker::v1::SampleTask task;
  task.set_recipe(NextValidation().recipe());
  return task;
}

// Validations and samples.

v1::ValidationEvent Training::Validate(Reports reports, int averaged) {
  const worker::v1::Scores total = SumScores(reports);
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
  if (is_best) {
    state_.set_best_score(score);
    state_.set_best_step(state_.step());
  }
  state_.set_stale_validations(is_best ? 0 : state_.stale_validations() + 1);
  if (out_of_patience()) validation.set_stops(true);
}

void Training::InheritBest(const store::v1::Manifest& checkpoint,
                           const store::v1::TrainingState& best) {
  if (!spec_.validate().has_patience() || spec_.validate().metric() == "bleu" ||
      state_.has_best_score() || !MayValidateOnSameData(checkpoint, spec_))
    return;
  state_.set_best_score(best.validation_loss());
  state_.set_best_step(best.step());
}

void Training::ForgetBest() {
  state_.clear_best_score();
  state_.clear_best_step();
  state_.clear_stale_validations();
}

v1::SampleEvent Training::Sample(Reports reports) {
  constexpr size_t kMaxBytes = 8 << 10;
  const v1::Generated& generated = reports.front().generated();
  v1::SampleEvent sample;
  sample.set_step(state_.step());
  for (int i = 0; i < std::min(generated.texts_size(), spec_.sample().prompts_size()); ++i) {
    v1::Answer& answer = *sample.add_answers();
    answer.set_prompt(Abridge(spec_.sample().prompts(i), kMaxBytes));
    answer.set_text(Abridge(generated.texts(i), kMaxBytes));
  }
  state_.set_sampled_step(state_.step());
  return sample;
}

}  // namespace halfstep::coordinator
