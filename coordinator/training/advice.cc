#include "coordinator/training/advice.h"

#include "common/spec/policies.h"
#include "common/spec/spec.h"
#include "coordinator/training/timetable.h"

namespace halfstep::coordinator {
namespace {

constexpr const char* kCalmDown = "lower optimizer.lr, or raise schedule.warmup_steps";

std::string AboutGradients(const v1::JobSpec& spec, const Recipe& recipe) {
  if (!recipe.scales_loss()) return kCalmDown;
  switch (PolicyOf(spec.loss_scale())->signal) {
    case Policy::Signal::kNothing:
      return "lower loss_scale.initial, or set loss_scale.policy to adaptive";
    case Policy::Signal::kOverflows:
      if (spec.loss_scale().tolerance() >= 1) return "lower loss_scale.tolerance";
      return spec.loss_scale().has_threshold()
                 ? "lower loss_scale.threshold and loss_scale.min, or set loss_scale.policy to "
                   "adaptive"
                 : "lower loss_scale.min, or set loss_scale.policy to adaptive";
    case Policy::Signal::kPeak:
      break;
  }
  return "lower loss_scale.min or optimizer.lr";
}

std::vector<std::string> SettingsAgainst(const v1::JobSpec& spec, v1::Cause cause) {
  const Recipe& recipe = *FindRecipe(spec.precision().recipe());
  const bool adaptive = PolicyOf(spec.loss_scale())->signal == Policy::Signal::kPeak;
  switch (cause) {
    case v1::CAUSE_GRADIENT_OVERFLOW:
      if (recipe.scales_loss() && !adaptive) return {"loss_scale.policy=adaptive"};
      break;
    case v1::CAUSE_FORWARD_OVERFLOW:
    case v1::CAUSE_WEIGHT_TOO_LARGE:
      if (recipe.activations == DType::kF16) return {"precision.recipe=bf16"};
      break;
    case v1::CAUSE_WIRE_OVERFLOW:
      if (recipe.masters == DType::kF32) return {"precision.reduce=fp32"};
      return {"precision.recipe=fp16"};
    case v1::CAUSE_OUT_OF_MEMORY:
    case v1::CAUSE_REDUCE_MISMATCH:
    case v1::CAUSE_WRONG_ARITHMETIC:
      return {};
    default:
      break;
  }
  std::vector<std::string> settings = {
      fmt::format("optimizer.lr={:.3g}", spec.optimizer().lr() / 4)};
  if (spec.schedule().min_lr() > 0)
    settings.push_back(fmt::format("schedule.min_lr={:.3g}", spec.schedule().min_lr() / 4));
  return settings;
}

}  // namespace

v1::Recovery SuggestRecovery(const v1::JobSpec& spec, const v1::AttemptEvent& attempt,
                             std::span<const std::string> memory_settings,
                             const std::set<int64_t>& checkpoints, int64_t first_faulty_step) {
  v1::Recovery recovery;
  for (const std::string& setting : memory_settings) recovery.add_set(setting);
  for (std::string& setting : SettingsAgainst(spec, attempt.cause()))
    recovery.add_set(std::move(setting));
  if (first_faulty_step > 0 && checkpoints.lower_bound(first_faulty_step) != checkpoints.end())
    recovery.set_from_step(CheckpointBefore(first_faulty_step, checkpoints));
  return recovery;
}

std::string Advise(const v1::JobSpec& spec, const v1::AttemptEvent& attempt, bool scale_helps,
                   const std::string& memory_advice) {
  const Recipe& recipe =
      *FindRecipe(attempt.has_recipe() ? attempt.recipe() : spec.precision().recipe());
  switch (attempt.cause()) {
    case v1::CAUSE_GRADIENT_OVERFLOW:
      if (!scale_helps) return AboutGradients(spec, recipe);
      if (attempt.verdict() == v1::VERDICT_RETRY) return "";
      return "to keep such batches, set loss_scale.policy to adaptive and on_overflow to retry";
    case v1::CAUSE_FORWARD_OVERFLOW:
    case v1::CAUSE_WEIGHT_TOO_LARGE:
      if (attempt.step() == 1 && recipe.activations == DType::kF16)
        return "the initial weights are too large for this precision.recipe; make them smaller, or "
               "set it to bf16";
      return recipe.activations == DType::kF16
                 ? "no loss scale can help; lower optimizer.lr, or set precision.recipe to bf16, "
                   "which has FP32's range"
                 : kCalmDown;
    case v1::CAUSE_FORWARD_NAN:
      return "no loss scale can help; look at the samples, or lower optimizer.lr";
    case v1::CAUSE_NON_FINITE_WEIGHT:
      return spec.optimizer().clip_norm() > 0 ? kCalmDown
                                              : "lower optimizer.lr, or set optimizer.clip_norm";
    case v1::CAUSE_WIRE_OVERFLOW:
      return scale_helps ? "" : "set precision.reduce to fp32";
    case v1::CAUSE_OUT_OF_MEMORY:
      return attempt.verdict() == v1::VERDICT_RETRY ? "" : memory_advice;
    case v1::CAUSE_REDUCE_MISMATCH:
      return "check the workers' devices and network with `halfstep doctor`";
    case v1::CAUSE_SPIKE:
      return attempt.verdict() == v1::VERDICT_FAIL ? kCalmDown : "";
    case v1::CAUSE_WRONG_ARITHMETIC:
      return attempt.has_rank() ? "test that worker's device"
                                : "test the suspects' devices; with three data-parallel workers "
                                  "the job can tell which is wrong";
    default:
      return "";
  }
}

}  // namespace halfstep::coordinator
