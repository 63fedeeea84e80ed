// `halfstep verify` and `halfstep bench`.

#include <algorithm>
#include <cmath>

#include "cli/commands.h"
#include "cli/display.h"
#include "cli/prober.h"
#include "common/spec/fault_text.h"
#include "common/spec/json.h"
#include "common/spec/spec.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

constexpr size_t kMaxCases = 256;

std::string Heading(const v1::ProbeResult& result) {
  return Printable(fmt::format(
      "{} on {}, {}", result.spec().name(), result.device(),
      result.spec().data().train().empty() ? "with random tokens" : "with its own data"));
}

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

// Each of the lists that is given, by each of the others.
StatusOr<std::vector<v1::JobSpec>> BenchCases(const v1::JobSpec& base, const Arguments& arguments) {
  std::vector<v1::JobSpec> cases = {base};
  const auto vary = [&](const auto& values, const auto& set) {
    if (values.empty() || cases.size() > kMaxCases) return;
    for (const v1::JobSpec& one : std::exchange(cases, {})) {
      for (size_t i = 0; i < std::min(values.size(), kMaxCases + 1); ++i)
        set(values[i], cases.emplace_back(one));
    }
  };
  vary(arguments.lengths,
       [](int length, v1::JobSpec& spec) { spec.mutable_data()->set_sequence_length(length); });
  vary(arguments.batch_sizes, [](int size, v1::JobSpec& spec) {
    spec.mutable_batch()->set_size(size);
    if (spec.batch().micro_size() > size) spec.mutable_batch()->set_micro_size(size);
  });
  vary(arguments.recipes, [](const std::string& recipe, v1::JobSpec& spec) {
    // The job's other precision settings go with its own recipe.
    if (Lowercase(recipe) != Lowercase(spec.precision().recipe())) spec.clear_precision();
    spec.mutable_precision()->set_recipe(recipe);
  });
  if (cases.size() > kMaxCases)
    return Invalid("the lists make over {} cases, which is the limit", kMaxCases);
  for (v1::JobSpec& one : cases) {
    HS_ASSIGN_OR_RETURN(one, ResolveProbeSpec(one));
  }
  return cases;
}

Json BenchJson(const v1::JobSpec& spec, const StatusOr<v1::ProbeResult>& result) {
  Json json = {{"recipe", spec.precision().recipe()}, {"batch_size", spec.batch().size()}};
  if (spec.data().has_sequence_length()) json["sequence_length"] = spec.data().sequence_length();
  if (!result.ok()) {
    json["error"] = Message(result.status());
    return json;
  }
  const v1::Benchmark& benchmark = result->benchmark();
  json.update({{"micro_size", spec.batch().micro_size()}, {"device", result->device()}});
  json.update(ToJson(benchmark));
  if (benchmark.has_peak_flops())
    json["share_of_peak"] = benchmark.flops() / benchmark.peak_flops();
  return json;
}

Row BenchRow(const v1::JobSpec& spec, const StatusOr<v1::ProbeResult>& result) {
  Row row = {
      spec.precision().recipe(), std::to_string(spec.batch().size()),
      spec.data().has_sequence_length() ? std::to_string(spec.data().sequence_length()) : "-"};
  if (!result.ok()) {
    row.emplace_back("failed");
    return row;
  }
  const v1::Benchmark& benchmark = result->benchmark();
  row.insert(row.end(),
             {fmt::format("{:.2f} ms", 1000 * benchmark.step_seconds()),
              Thousands(benchmark.tokens_per_second()),
              benchmark.has_peak_flops()
                  ? fmt::format("{:.0f}%", 100 * benchmark.flops() / benchmark.peak_flops())
                  : "-",
              FormatBytes(static_cast<double>(benchmark.peak_memory_bytes())),
              fmt::format("{:.1f}", static_cast<double>(benchmark.state_bytes()) /
                                        static_cast<double>(benchmark.parameters()))});
  return row;
}

std::string ProfileTable(const v1::ProbeResult& result) {
  const v1::Benchmark& benchmark = result.benchmark();
  double whole = 0;
  for (const v1::StepPart& phase : benchmark.phases()) whole += phase.seconds();
  std::vector<Row> rows = {{"PART", "TIME", "SHARE", "CALLS", "OF PEAK"}};
  for (const auto* parts : {&benchmark.phases(), &benchmark.kernels()}) {
    for (const v1::StepPart& part : *parts) {
      rows.push_back({Printable(part.name()), fmt::format("{:.2f} ms", 1000 * part.seconds()),
                      fmt::format("{:.1f}%", 100 * part.seconds() / whole),
                      part.has_calls() ? fmt::format("{:.0f}", part.calls()) : "",
                      part.has_operations() && benchmark.has_peak_flops()
                          ? fmt::format("{:.0f}%", 100 * part.operations() / part.seconds() /
                                                       benchmark.peak_flops())
                          : ""});
    }
  }
  return fmt::format("\n{}, batch {}, length {}\n{}", Printable(result.spec().precision().recipe()),
                     result.spec().batch().size(), result.spec().data().sequence_length(),
                     Table(std::move(rows)));
}

}  // namespace

Status Verify(Connection* cluster, const Arguments& arguments) {
  Prober prober(cluster, arguments);
  HS_ASSIGN_OR_RETURN(v1::Probe probe, prober.Prepare());
  probe.mutable_verify()->set_atol(arguments.atol);
  probe.mutable_verify()->set_rtol(arguments.rtol);
  HS_ASSIGN_OR_RETURN(const v1::ProbeResult result, prober.Run(probe));

  const auto& tensors = result.verification().tensors();
  const auto differs = [](const v1::TensorComparison& tensor) { return tensor.mismatches() > 0; };
  const auto first = std::ranges::find_if(tensors, differs);
  const std::string& recipe = result.spec().precision().recipe();
  const std::string limits = fmt::format("atol {:g} and rtol {:g}", arguments.atol, arguments.rtol);
  if (arguments.json) {
    Json json = {
        {"match", first == tensors.end()}, {"recipe", recipe}, {"device", result.device()}};
    json.update(ToJson(result.verification()));
    PrintJson(json);
  } else {
    Print(fmt::format("{}: {} at loss scale {}, against fp32\n{}", Heading(result),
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

Status Bench(Connection* cluster, const Arguments& arguments) {
  Prober prober(cluster, arguments);
  HS_ASSIGN_OR_RETURN(v1::Probe probe, prober.Prepare());
  probe.mutable_bench()->set_seconds(arguments.seconds);
  probe.mutable_bench()->set_profile(arguments.profile);
  HS_ASSIGN_OR_RETURN(const std::vector<v1::JobSpec> cases, BenchCases(probe.spec(), arguments));
  Json json = Json::array();
  std::vector<Row> rows = {
      {"RECIPE", "BATCH", "LENGTH", "STEP", "TOKENS/S", "OF PEAK", "MEMORY", "BYTES/PARAMETER"}};
  Status status;
  std::string heading;
  std::string profiles;
  for (const v1::JobSpec& one : cases) {
    *probe.mutable_spec() = one;
    const StatusOr<v1::ProbeResult> result = prober.Run(probe);
    // A case that does not fit is a finding too, and the others still count.
    if (!result.ok() && cases.size() == 1) return result.status();
    status.Update(result.status());
    if (result.ok() && heading != Heading(*result) && !arguments.json)
      Print((heading = Heading(*result)) + "\n");
    json.push_back(BenchJson(result.ok() ? result->spec() : one, result));
    rows.push_back(BenchRow(result.ok() ? result->spec() : one, result));
    if (result.ok() && arguments.profile) profiles += ProfileTable(*result);
    if (!result.ok() && !absl::IsAborted(result.status())) break;
  }
  arguments.json ? PrintJson(json) : Print(Table(std::move(rows)) + profiles);
  return status;
}

}  // namespace halfstep::cli
