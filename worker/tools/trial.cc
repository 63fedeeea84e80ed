#include "worker/tools/trial.h"

#include <algorithm>
#include <cmath>

#include "common/spec/policies.h"
#include "common/spec/spec.h"
#include "worker/engine/memory_plan.h"

namespace halfstep {

StatusOr<Trial> Trial::Start(Device& device, v1::JobSpec spec, const Sandbox& sandbox,
                             const Path& checkpoint) {
  // One device has it all.
  spec.mutable_workers()->clear_pipeline_stages();
  spec.mutable_workers()->clear_shard_optimizer();
  spec.mutable_workers()->clear_shard_copies();
  HS_ASSIGN_OR_RETURN(Workload workload, Workload::Open(spec, {sandbox, checkpoint}));
  spec.mutable_workers()->set_min(1);
  const Hardware hardware = Hardware::Of(device);
  HS_ASSIGN_OR_RETURN(const v1::MemoryPlan plan,
                      PlanMemory(spec, workload, /*workers=*/1, hardware));
  if (!spec.batch().has_micro_size()) spec.mutable_batch()->set_micro_size(plan.micro_size());
  HS_RETURN_IF_ERROR(workload.Allocate(device, spec));
  workload.store->packed().Reset(RoomForPackedWeights(plan, hardware));
  HS_RETURN_IF_ERROR(workload.store->Initialize());
  workload.FitSpec(/*workers=*/1, device.traits().appetite.tokens_per_pass, spec);
  return Trial(device, std::move(spec), std::move(workload));
}

Trial::Trial(Device& device, v1::JobSpec spec, Workload workload)
    : device_(&device), spec_(std::move(spec)), workload_(std::move(workload)) {
  const bool scales = FindRecipe(spec_.precision().recipe())->scales_loss();
  task_.set_recipe(spec_.precision().recipe());
  task_.set_loss_scale(scales ? spec_.loss_scale().initial() : 1);
  task_.set_scales_sum(scales && spec_.loss_scale().multiplies() == "sum");
  task_.set_wants_peak(scales && PolicyOf(spec_.loss_scale())->signal == Policy::Signal::kPeak);
  task_.set_wire_scale(1);
  task_.set_samples(spec_.batch().size());
  task_.set_micro_size(spec_.batch().micro_size());
  task_.set_recompute(spec_.model().recompute());
}

StatusOr<worker::v1::Trained> Trial::Attempt() {
  SoloCommunicator alone;
  worker::v1::Trained trained;
  const Status status = workload_.trainer->Train(task_, *workload_.train, alone, trained);
  if (absl::IsResourceExhausted(status))
    return Error(status.code(),
                 "{}; lower batch.micro_size or data.sequence_length, or set model.recompute",
                 Message(status));
  HS_RETURN_IF_ERROR(status);
  return trained;
}

void Trial::Apply(double learning_rate) {
  worker::v1::Decision decision;
  decision.set_step(++step_);
  decision.set_lr(learning_rate);
  decision.set_clip_factor(1);
  workload_.trainer->Apply(decision);
}

Status Trial::FindScale() {
  if (!FindRecipe(task_.recipe())->scales_loss() ||
      PolicyOf(spec_.loss_scale())->signal == Policy::Signal::kNothing)
    return OkStatus();
  const v1::LossScaleSpec& limits = spec_.loss_scale();
  const bool wanted_peak = task_.wants_peak();
  task_.set_wants_peak(true);
  for (int tries = 0; tries < 8; ++tries) {
    HS_ASSIGN_OR_RETURN(const worker::v1::Trained trained, Attempt());
    const double peak = trained.stored_peak();
    if (peak == 0 ||
        (trained.has_fault() && trained.fault().cause() != v1::CAUSE_GRADIENT_OVERFLOW))
      break;
    const double scale = std::isfinite(peak)
                             ? ScaleBelowOverflow(peak / task_.loss_scale(),
                                                  limits.has_margin() ? limits.margin() : 2)
                             : task_.loss_scale() / 256;
    task_.set_loss_scale(std::clamp(scale, limits.has_min() ? limits.min() : kMinScale,
                                    limits.has_max() ? limits.max() : kMaxScale));
    if (std::isfinite(trained.grad_norm()) && peak >= 1) break;
  }
  task_.set_wants_peak(wanted_peak);
  return OkStatus();
}

StatusOr<std::vector<float>> Trial::Download(const Tensor& tensor, double factor) const {
  std::vector<float> values(tensor.elements());
  HS_RETURN_IF_ERROR(DownloadAsFloats(*device_, tensor, std::as_writable_bytes(std::span(values))));
  for (float& value : values) value *= static_cast<float>(factor);
  return values;
}

StatusOr<std::vector<float>> Trial::UnscaledGradient(const Parameter& parameter) const {
  return Download(parameter.gradient, 1 / workload_.trainer->gradient_scale());
}

}  // namespace halfstep
