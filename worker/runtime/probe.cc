#include "worker/runtime/probe.h"

#include <absl/cleanup/cleanup.h>
#include <absl/time/clock.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "worker/runtime/memory_plan.h"
#include "worker/runtime/trial.h"

namespace halfstep {
namespace {

struct Captured {
  std::string name;
  const char* kind;
  std::vector<float> values;
};

// The first micro-batch's outputs, then the whole batch's gradients.
StatusOr<std::vector<Captured>> Capture(Trial& trial) {
  const std::vector<Segment>& segments = trial.workload().model->segments();
  std::vector<Captured> tensors;
  Status status;
  trial.workload().trainer->Observe([&](const Segment& segment, const Bundle& output) {
    if (tensors.size() == segments.size()) return;
    const bool last = &segment == &segments.back();
    StatusOr<std::vector<float>> values =
        trial.Download(last ? output.scores.Columns({0, 1}) : Tensor(output.hidden.value));
    status.Update(values.status());
    tensors.push_back(
        {last ? "loss" : segment.name, "output", std::move(values).value_or(std::vector<float>())});
  });
  status.Update(trial.Attempt().status());
  trial.workload().trainer->Observe(nullptr);
  HS_RETURN_IF_ERROR(status);
  for (const Segment& segment : std::views::reverse(segments)) {
    for (const Parameter* parameter : std::views::reverse(segment.parameters)) {
      if (parameter->frozen) continue;
      HS_ASSIGN_OR_RETURN(std::vector<float> values, trial.UnscaledGradient(*parameter));
      tensors.push_back({parameter->name, "gradient", std::move(values)});
    }
  }
  return tensors;
}

v1::TensorComparison Compare(const Captured& actual, const Captured& expected,
                             const v1::VerifyProbe& limits) {
  double largest = 0;
  double differences = 0;
  double squares = 0;
  int64_t mismatches = 0;
  for (size_t i = 0; i < actual.values.size(); ++i) {
    const double want = expected.values[i];
    const double difference = std::abs(actual.values[i] - want);
    if (!std::isfinite(difference) || difference > limits.atol() + limits.rtol() * std::abs(want))
      ++mismatches;
    if (!std::isnan(largest) && !(difference <= largest)) largest = difference;
    differences += difference * difference;
    squares += want * want;
  }
  v1::TensorComparison comparison;
  comparison.set_name(actual.name);
  comparison.set_kind(actual.kind);
  comparison.set_elements(std::ssize(actual.values));
  comparison.set_mismatches(mismatches);
  comparison.set_max_difference(largest);
  comparison.set_relative_error(differences == 0 ? 0 : std::abs(std::sqrt(differences / squares)));
  return comparison;
}

Status Verify(Device& device, const v1::ProbeTask& task, v1::ProbeResult& result) {
  const v1::Probe& probe = task.probe();
  // One after the other, so that it fits wherever the job in FP32 would.
  const auto run = [&](const v1::JobSpec& spec, bool own) -> StatusOr<std::vector<Captured>> {
    device.Reset();
    HS_ASSIGN_OR_RETURN(Trial trial,
                        Trial::Start(device, spec, Sandbox::Of(task), probe.checkpoint()));
    HS_RETURN_IF_ERROR(trial.FindScale());
    if (own) *result.mutable_spec() = trial.spec();
    if (own) result.mutable_verification()->set_loss_scale(trial.task().loss_scale());
    return Capture(trial);
  };
  HS_ASSIGN_OR_RETURN(const std::vector<Captured> actual, run(probe.spec(), true));
  v1::JobSpec in_fp32 = result.spec();
  in_fp32.mutable_precision()->set_recipe(std::string(kFp32Recipe.name));
  in_fp32.mutable_precision()->set_reduce("fp32");
  in_fp32.mutable_precision()->clear_tf32();
  HS_ASSIGN_OR_RETURN(const std::vector<Captured> expected, run(in_fp32, false));
  for (size_t i = 0; i < actual.size(); ++i)
    *result.mutable_verification()->add_tensors() = Compare(actual[i], expected[i], probe.verify());
  return OkStatus();
}

// The rate is zero, which costs the same and keeps every step as sound as the first.
StatusOr<v1::Trained> TakeStep(Device& device, Trial& trial) {
  HS_ASSIGN_OR_RETURN(v1::Trained trained, trial.Attempt());
  if (!std::isfinite(trained.grad_norm()) || trained.has_fault()) {
    return Error(StatusCode::kAborted,
                 "{} is not finite under {}, so there is no step to time; see `halfstep verify`",
                 trained.has_fault() ? trained.fault().tensor() : trained.bad_tensor(),
                 trial.task().recipe());
  }
  trial.Apply(0);
  HS_RETURN_IF_ERROR(device.Synchronize());
  return trained;
}

Status Profile(Device& device, Trial& trial, v1::Benchmark& out) {
  const int64_t steps = std::clamp<int64_t>(out.steps() / 4, 1, 100);
  const auto mean = [&](auto total) {
    return static_cast<double>(total) / static_cast<double>(steps);
  };
  KernelClock clock(device.backend());
  device.set_clock(&clock);
  const absl::Cleanup stop = [&] { device.set_clock(nullptr); };
  std::array<std::pair<const char*, double>, 3> phases = {
      {{"forward", 0}, {"backward", 0}, {"update", 0}}};
  for (int64_t step = 0; step < steps; ++step) {
    HS_ASSIGN_OR_RETURN(const v1::Trained trained, TakeStep(device, trial));
    clock.Collect();
    phases[0].second += trained.effort().forward_seconds();
    phases[1].second += trained.effort().backward_seconds() + trained.effort().reduce_seconds();
    phases[2].second += trained.effort().update_seconds();
  }
  for (const auto& [name, seconds] : phases) {
    v1::StepPart& part = *out.add_phases();
    part.set_name(name);
    part.set_seconds(mean(seconds));
  }
  for (const auto& [name, total] : clock.totals()) {
    v1::StepPart& part = *out.add_kernels();
    part.set_name(name);
    part.set_seconds(mean(total.seconds));
    part.set_calls(mean(total.calls));
    if (total.operations > 0) part.set_operations(mean(total.operations));
  }
  std::sort(out.mutable_kernels()->begin(), out.mutable_kernels()->end(),
            [](const v1::StepPart& a, const v1::StepPart& b) { return a.seconds() > b.seconds(); });
  return OkStatus();
}

Status Bench(Device& device, const v1::ProbeTask& task, const std::function<bool()>& wanted,
             v1::ProbeResult& result) {
  constexpr size_t kLeastSteps = 3;
  constexpr size_t kMostSteps = 100'000;
  const v1::Probe& probe = task.probe();
  HS_ASSIGN_OR_RETURN(Trial trial,
                      Trial::Start(device, probe.spec(), Sandbox::Of(task), probe.checkpoint()));
  HS_RETURN_IF_ERROR(trial.FindScale());
  HS_ASSIGN_OR_RETURN(const v1::Trained first, TakeStep(device, trial));
  const double operations_before = device.operations();
  std::vector<double> seconds;
  const absl::Time end = absl::Now() + absl::Seconds(probe.bench().seconds());
  while (seconds.size() < kLeastSteps || (absl::Now() < end && seconds.size() < kMostSteps)) {
    if (!wanted()) return absl::CancelledError("its client has gone");
    const absl::Time start = absl::Now();
    HS_RETURN_IF_ERROR(TakeStep(device, trial).status());
    seconds.push_back(absl::ToDoubleSeconds(absl::Now() - start));
  }
  std::ranges::sort(seconds);
  const double median = seconds[seconds.size() / 2];

  *result.mutable_spec() = trial.spec();
  v1::Benchmark& out = *result.mutable_benchmark();
  out.set_steps(std::ssize(seconds));
  out.set_step_seconds(median);
  out.set_tokens_per_second(static_cast<double>(first.scores().tokens()) / median);
  out.set_flops((device.operations() - operations_before) / static_cast<double>(seconds.size()) /
                median);
  if (const double peak =
          device.backend().PeakFlops(FindRecipe(trial.task().recipe())->activations);
      peak > 0)
    out.set_peak_flops(peak);
  out.set_peak_memory_bytes(device.held_bytes());
  out.set_state_bytes(trial.workload().store->bytes());
  out.set_parameters(trial.workload().model->CountParameters(true) +
                     trial.workload().model->CountParameters(false));
  return probe.bench().profile() ? Profile(device, trial, out) : OkStatus();
}

// It needs no masters and no moments, so all of the model is held as frozen weights are.
Status Generate(Device& device, const v1::ProbeTask& task, const std::function<bool()>& wanted,
                v1::ProbeResult& result) {
  constexpr size_t kMostAnswerBytes = 3 << 20;
  const v1::Probe& probe = task.probe();
  const v1::JobSpec& spec = probe.spec();
  const Recipe& recipe = *FindRecipe(spec.precision().recipe());
  HS_RETURN_IF_ERROR(
      Annotate(device.backend().AllowTf32(spec.precision().tf32()), "precision.tf32"));
  std::vector<std::string> notes;
  HS_ASSIGN_OR_RETURN(ModelSource source, ModelSource::Open(spec, Sandbox::Of(task), notes));
  if (!probe.checkpoint().empty())
    HS_RETURN_IF_ERROR(source.UseCheckpoint(spec, Sandbox::Of(task), probe.checkpoint()));
  HS_RETURN_IF_ERROR(source.codec.status());
  HS_RETURN_IF_ERROR(CheckSettingsFit(spec, *source.model));
  HS_ASSIGN_OR_RETURN(const Prompts prompts,
                      Prompts::Prepare(probe.generate(), spec, *source.model, **source.codec));
  std::vector<ParameterLayout::Placement> all;
  for (Parameter* parameter : source.model->parameters()) all.push_back({parameter, {}, true});
  FrozenWeights weights(device, std::move(all));
  HS_RETURN_IF_ERROR(weights.Use(recipe.activations, source.weights));
  Decoder decoder(device, *source.model, recipe);
  HS_ASSIGN_OR_RETURN(const std::vector<std::string> texts, prompts.Answer(decoder, wanted));
  result.mutable_generated()->mutable_texts()->Assign(texts.begin(), texts.end());
  result.mutable_generated()->set_continues(source.model->objective == Objective::kNextToken &&
                                            !probe.generate().chat());
  return result.ByteSizeLong() < kMostAnswerBytes
             ? OkStatus()
             : Invalid("the answers come to over 3 MiB; give fewer prompts at a time");
}

Status Plan(const Device& device, const v1::ProbeTask& task, v1::ProbeResult& result) {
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

Status RunProbe(Device& device, const v1::ProbeTask& task, const std::function<bool()>& wanted,
                v1::ProbeResult& result) {
  if (task.probe().has_verify()) return Verify(device, task, result);
  if (task.probe().has_bench()) return Bench(device, task, wanted, result);
  if (task.probe().has_generate()) return Generate(device, task, wanted, result);
  if (task.probe().has_plan()) return Plan(device, task, result);
  return absl::UnimplementedError("this worker does not know the probe");
}

}  // namespace halfstep
