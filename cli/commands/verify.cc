// `halfstep verify`.

#include <algorithm>
#include <cmath>

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/local/prober.h"
#include "cli/render/display.h"
#include "common/spec/fault_text.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

struct VerifyOptions {
  ProbeOptions probe;
  double atol = 1e-2;
  double rtol = 1e-2;
};

std::string ComparisonTable(const v1::Verification& verification) {
  std::vector<Row> rows = {{"TENSOR", "KIND", "MAX DIFFERENCE", "RELATIVE ERROR", "MISMATCHES"}};
  for (const v1::TensorComparison& tensor : verification.tensors()) {
    rows.push_back({tensor.name(), tensor.kind(), fmt::format("{:.1e}", tensor.max_difference()),
                    fmt::format("{:.1e}", tensor.relative_error()),
                    tensor.mismatches() == 0
                        ? "none"
                        : fmt::format("{} of {}", tensor.mismatches(), tensor.elements())});
  }
  return Table(std::move(rows));
}

Status RunVerify(const GlobalOptions& global, const VerifyOptions& options) {
  HS_ASSIGN_OR_RETURN(Prober prober, OpenProber(global, options.probe));
  HS_ASSIGN_OR_RETURN(v1::Probe probe, prober.Prepare());
  probe.mutable_verify()->set_atol(options.atol);
  probe.mutable_verify()->set_rtol(options.rtol);
  HS_ASSIGN_OR_RETURN(const v1::ProbeResult result, prober.Run(probe));

  const auto& tensors = result.verification().tensors();
  const auto differs = [](const v1::TensorComparison& tensor) { return tensor.mismatches() > 0; };
  const auto first = std::ranges::find_if(tensors, differs);
  const std::string& recipe = result.spec().precision().recipe();
  const std::string limits = fmt::format("atol {:g} and rtol {:g}", options.atol, options.rtol);
  if (global.json) {
    Json json = {
        {"match", first == tensors.end()}, {"recipe", recipe}, {"device", result.device()}};
    json.update(ToJson(result.verification()));
    PrintJson(json);
  } else {
    Print(fmt::format("{}: {} at loss scale {}, against fp32\n{}", ProbeHeading(result),
                      Printable(recipe), ScaleText(result.verification().loss_scale()),
                      ComparisonTable(result.verification())));
    if (first == tensors.end())
      Print(fmt::format("all {} tensors match within {}\n", tensors.size(), limits));
  }
  if (first == tensors.end()) return OkStatus();
  const auto broken = std::ranges::find_if(tensors, [](const v1::TensorComparison& tensor) {
    return !std::isfinite(tensor.max_difference());
  });
  const v1::TensorComparison& named = *(broken == tensors.end() ? first : broken);
  return Error(StatusCode::kAborted,
               "{} of {} tensors do not match within {}; the first{} is the {} of {}",
               std::ranges::count_if(tensors, differs), tensors.size(), limits,
               broken == tensors.end() ? "" : " that is not finite", named.kind(), named.name());
}

}  // namespace

void AddVerifyCommand(CommandRegistry& registry) {
  const auto [command, options] = registry.Add(
      "verify", "Compare one batch in the job's recipe with FP32, tensor by tensor", &RunVerify);
  AddProbeFlags(registry, command, options.probe);
  AddScriptArguments(command, options.probe.script_arguments);
  command.add_option("--atol", options.atol, "The absolute tolerance")->capture_default_str();
  command.add_option("--rtol", options.rtol, "The relative tolerance")->capture_default_str();
}

}  // namespace halfstep::cli
