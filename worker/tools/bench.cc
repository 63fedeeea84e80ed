#include "worker/tools/bench.h"

#include <absl/cleanup/cleanup.h>
#include <absl/time/clock.h>

#include <algorithm>
#include <cmath>

#include "worker/tools/trial.h"

namespace halfstep {
namespace {

// The rate is zero, which costs the same and keeps every step as sound as the first.
StatusOr<worker::v1::Trained> TakeStep(Device& device, Trial& trial) {
  HS_ASSIGN_OR_RETURN(worker::v1::Trained trained, trial.Attempt());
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
    HS_ASSIGN_OR_RETURN(const worker::v1::Trained trained, TakeStep(device, trial));
    clock.Collect();
    phases[0].second += trained.timings().forward_seconds();
    phases[1].second += trained.timings().backward_seconds() + trained.timings().reduce_seconds();
    phases[2].second += trained.timings().update_seconds();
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

}  // namespace

Status Bench(Device& device, const worker::v1::ProbeTask& task, const std::function<bool()>& wanted,
             v1::ProbeResult& result) {
  constexpr size_t kMinSteps = 3;
  constexpr size_t kMaxSteps = 100'000;
  const v1::Probe& probe = task.probe();
  HS_ASSIGN_OR_RETURN(Trial trial,
                      Trial::Start(device, probe.spec(), Sandbox::Of(task), probe.checkpoint()));
  HS_RETURN_IF_ERROR(trial.FindScale());
  HS_ASSIGN_OR_RETURN(const worker::v1::Trained first, TakeStep(device, trial));
  const double operations_before = device.operations();
  std::vector<double> seconds;
  const absl::Time end = absl::Now() + absl::Seconds(probe.bench().seconds());
  while (seconds.size() < kMinSteps || (absl::Now() < end && seconds.size() < kMaxSteps)) {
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
  out.set_tokens_per_second(static_cast<double>(first.scores().processed_tokens()) / median);
  out.set_targets_per_second(first.scores().weight() / median);
  out.set_flops((device.operations() - operations_before) / static_cast<double>(seconds.size()) /
                median);
  if (const double peak =
          device.backend().PeakFlops(FindRecipe(trial.task().recipe())->activations);
      peak > 0)
    out.set_peak_flops(peak);
  out.set_peak_memory_bytes(device.held_bytes());
  out.set_state_bytes(trial.workload().store->bytes());
  out.set_parameters(trial.workload().model->CountParameters());
  return probe.bench().profile() ? Profile(device, trial, out) : OkStatus();
}

}  // namespace halfstep
