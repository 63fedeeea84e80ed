// `halfstep bench`.

#include <algorithm>
#include <utility>

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/local/prober.h"
#include "cli/render/display.h"
#include "common/spec/spec.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

struct BenchOptions {
  ProbeOptions probe;
  std::vector<std::string> recipes;
  std::vector<int> batch_sizes;
  std::vector<int> lengths;
  double seconds = 2;
  bool profile = false;
};

constexpr size_t kMaxCases = 256;

// Each of the lists that is given, by each of the others.
StatusOr<std::vector<v1::JobSpec>> BenchCases(const v1::JobSpec& base,
                                              const BenchOptions& options) {
  std::vector<v1::JobSpec> cases = {base};
  const auto vary = [&](const auto& values, const auto& set) {
    if (values.empty() || cases.size() > kMaxCases) return;
    for (const v1::JobSpec& one : std::exchange(cases, {})) {
      for (size_t i = 0; i < std::min(values.size(), kMaxCases + 1); ++i)
        set(values[i], cases.emplace_back(one));
    }
  };
  vary(options.lengths,
       [](int length, v1::JobSpec& spec) { spec.mutable_data()->set_sequence_length(length); });
  vary(options.batch_sizes, [](int size, v1::JobSpec& spec) {
    spec.mutable_batch()->set_size(size);
    if (spec.batch().micro_size() > size) spec.mutable_batch()->set_micro_size(size);
  });
  vary(options.recipes, [](const std::string& recipe, v1::JobSpec& spec) {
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
              Thousands(benchmark.tokens_per_second()) +
                  (benchmark.targets_per_second() == benchmark.tokens_per_second()
                       ? ""
                       : fmt::format(" ({} predicted)", Thousands(benchmark.targets_per_second()))),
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

Status RunBench(const GlobalOptions& global, const BenchOptions& options) {
  HS_ASSIGN_OR_RETURN(Prober prober, OpenProber(global, options.probe));
  HS_ASSIGN_OR_RETURN(v1::Probe probe, prober.Prepare());
  probe.mutable_bench()->set_seconds(options.seconds);
  probe.mutable_bench()->set_profile(options.profile);
  HS_ASSIGN_OR_RETURN(const std::vector<v1::JobSpec> cases, BenchCases(probe.spec(), options));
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
    if (result.ok() && heading != ProbeHeading(*result) && !global.json)
      Print((heading = ProbeHeading(*result)) + "\n");
    json.push_back(BenchJson(result.ok() ? result->spec() : one, result));
    rows.push_back(BenchRow(result.ok() ? result->spec() : one, result));
    if (result.ok() && options.profile) profiles += ProfileTable(*result);
    if (!result.ok() && !absl::IsAborted(result.status())) break;
  }
  global.json ? PrintJson(json) : Print(Table(std::move(rows)) + profiles);
  return status;
}

void AddBenchFlags(CLI::App& command, BenchOptions& options) {
  const auto add_list = [&](const char* name, auto& values, const char* help) {
    command.add_option(name, values, help)
        ->delimiter(',')
        ->allow_extra_args(false)
        ->type_name("A,B,...");
  };
  add_list("--recipes", options.recipes, "Precision recipes to time; default the job's");
  add_list("--batch-sizes", options.batch_sizes, "Batch sizes to time; default the job's");
  add_list("--lengths", options.lengths, "Sequence lengths to time; default the job's");
  command.add_flag("--profile", options.profile, "Break each step down by phase and kernel");
  command.add_option("--seconds", options.seconds, "How long to time each case")
      ->capture_default_str();
}

}  // namespace

void AddBenchCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.Add("bench", "Measure a step's time and memory on one worker", &RunBench);
  AddProbeFlags(registry, command, options.probe);
  AddScriptArguments(command, options.probe.script_arguments);
  AddBenchFlags(command, options);
}

}  // namespace halfstep::cli
