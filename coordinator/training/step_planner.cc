#include "coordinator/training/step_planner.h"

#include <algorithm>

#include "common/spec/spec.h"
#include "coordinator/training/loss_scaler.h"

namespace halfstep::coordinator {

const Recipe& NextRecipe(const TrainingView& training) {
  const auto& [spec, state, length] = training;
  const bool in_fp32 = state.step() < spec.precision().fp32_warmup_steps() ||
                       state.trouble().remedy() == store::v1::REMEDY_FP32;
  return in_fp32 ? kFp32Recipe : *FindRecipe(spec.precision().recipe());
}

// FP16 gradients go on the wire as they are, under the loss scale.
bool ScalesWire(const TrainingView& training) {
  return FindRow(kWireFormats, training.spec.precision().reduce())->dtype == DType::kF16 &&
         NextRecipe(training).masters != DType::kF16;
}

worker::v1::TrainTask PlanAttempt(const TrainingView& training) {
  const auto& [spec, state, length] = training;
  const Recipe& recipe = NextRecipe(training);
  worker::v1::TrainTask task;
  task.set_step(state.step() + 1);
  task.set_attempt(state.attempt() + 1);
  task.set_recipe(std::string(recipe.name));
  task.set_loss_scale(recipe.scales_loss() ? state.scaler().scale() : 1);
  task.set_scales_sum(recipe.scales_loss() && spec.loss_scale().multiplies() == "sum");
  task.set_wire_scale(ScalesWire(training) ? state.wire_scaler().scale() : 1);
  task.set_first_sample(state.cursor());
  task.set_samples(spec.batch().size());
  task.set_micro_size(spec.batch().micro_size());
  task.set_rotation(state.trouble().remedy() == store::v1::REMEDY_UNSPECIFIED ? 0 : 1);
  task.set_recompute(spec.model().recompute());
  task.set_wants_peak(recipe.scales_loss() && LossScaler(spec.loss_scale()).follows_peak());
  task.set_requests_heard(HasRequests(state));
  if (spec.has_script() && state.validated_step() == state.step() && state.has_validation_loss())
    task.set_validation_loss(state.validation_loss());
  const int64_t interval = spec.statistics().every_steps();
  // What FP32 has room for says nothing of the job's own types.
  task.set_wants_segments(recipe.name == spec.precision().recipe() && interval > 0 &&
                          (task.step() == 1 || task.step() % interval == 0));
  for (const v1::Drill& drill : spec.drills()) {
    if (std::ranges::find(drill.attempts(), task.attempt()) == drill.attempts().end()) continue;
    v1::Drill& due = *task.add_drills();
    due.set_fault(drill.fault());
    due.set_rank(drill.rank());
    if (drill.has_factor()) due.set_factor(drill.factor());
  }
  return task;
}

worker::v1::EvaluateTask PlanValidation(const TrainingView& training) {
  const Recipe& own = *FindRecipe(training.spec.precision().recipe());
  const bool in_fp32 = training.state.stepped_in_fp32() && own.can_fall_back();
  worker::v1::EvaluateTask task;
  task.set_recipe(std::string((in_fp32 ? kFp32Recipe : own).name));
  task.set_micro_size(training.spec.batch().micro_size());
  return task;
}

worker::v1::SampleTask PlanSample(const TrainingView& training) {
  worker::v1::SampleTask task;
  task.set_recipe(PlanValidation(training).recipe());
  return task;
}

}  // namespace halfstep::coordinator
