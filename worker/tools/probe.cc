#include "worker/tools/probe.h"

#include "worker/engine/memory_plan.h"
#include "worker/engine/workload.h"
#include "worker/tools/bench.h"
#include "worker/tools/evaluate.h"
#include "worker/tools/preview.h"
#include "worker/tools/verify.h"

namespace halfstep {
namespace {

// It needs no masters and no moments, so all of the model is held as frozen weights are.
Status Generate(Device& device, const worker::v1::ProbeTask& task,
                const std::function<bool()>& wanted, v1::ProbeResult& result) {
  constexpr size_t kMaxAnswerBytes = 3 << 20;
  const v1::Probe& probe = task.probe();
  const v1::JobSpec& spec = probe.spec();
  const Recipe& recipe = *FindRecipe(spec.precision().recipe());
  HS_RETURN_IF_ERROR(
      Annotate(device.backend().AllowTf32(spec.precision().tf32()), "precision.tf32"));
  std::vector<std::string> notes;
  HS_ASSIGN_OR_RETURN(ModelSource source,
                      ModelSource::Open(spec, {Sandbox::Of(task), probe.checkpoint()}, notes));
  HS_RETURN_IF_ERROR(source.codec.status());
  HS_RETURN_IF_ERROR(CheckSettingsFit(spec, *source.model));
  HS_ASSIGN_OR_RETURN(const Prompts prompts,
                      Prompts::Prepare(probe.generate(), spec, *source.model, **source.codec));
  std::vector<ParameterLayout::Placement> all;
  for (Parameter* parameter : source.model->parameters()) all.push_back({parameter, {}, true});
  std::ranges::reverse(all);
  FrozenWeights weights(device, std::move(all));
  HS_RETURN_IF_ERROR(weights.Use(recipe.activations, source.weights));
  Decoder decoder(device, *source.model, recipe);
  HS_ASSIGN_OR_RETURN(const std::vector<std::string> texts, prompts.Answer(decoder, wanted));
  result.mutable_generated()->mutable_texts()->Assign(texts.begin(), texts.end());
  result.mutable_generated()->set_continues(source.model->objective == Objective::kNextToken &&
                                            !probe.generate().chat());
  result.mutable_generated()->set_can_chat((*source.codec)->chat.ok());
  return result.ByteSizeLong() < kMaxAnswerBytes
             ? OkStatus()
             : Invalid("the answers come to over 3 MiB; give fewer prompts at a time");
}

Status Plan(const Device& device, const worker::v1::ProbeTask& task, v1::ProbeResult& result) {
  const v1::PlanProbe& wish = task.probe().plan();
  const v1::JobSpec& spec = task.probe().spec();
  HS_ASSIGN_OR_RETURN(const Workload workload, Workload::Open(spec, {Sandbox::Of(task)}));
  const Hardware hardware = wish.has_gpu_bytes()   ? Hardware::Gpu(wish.gpu_bytes())
                            : wish.has_cpu_bytes() ? Hardware::Cpu(wish.cpu_bytes())
                                                   : Hardware::Of(device);
  HS_ASSIGN_OR_RETURN(*result.mutable_plan(), PlanMemory(spec, workload, wish.workers(), hardware));
  *result.mutable_spec() = spec;
  return OkStatus();
}

}  // namespace

Status RunProbe(Device& device, const worker::v1::ProbeTask& task,
                const std::function<bool()>& wanted, v1::ProbeResult& result) {
  if (task.probe().has_verify()) return Verify(device, task, result);
  if (task.probe().has_bench()) return Bench(device, task, wanted, result);
  if (task.probe().has_generate()) return Generate(device, task, wanted, result);
  if (task.probe().has_evaluate()) return EvaluateModel(device, task, result);
  if (task.probe().has_preview()) return Preview(task, result);
  if (task.probe().has_prepare())
    return AsUnsupported(Invalid("only the transformers engine prepares token files"));
  if (task.probe().has_plan()) return Plan(device, task, result);
  return absl::UnimplementedError("this worker does not know the probe");
}

}  // namespace halfstep
