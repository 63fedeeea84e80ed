#include "worker/tools/verify.h"

#include <cmath>
#include <ranges>

#include "worker/tools/trial.h"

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

}  // namespace

Status Verify(Device& device, const worker::v1::ProbeTask& task, v1::ProbeResult& result) {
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

}  // namespace halfstep
