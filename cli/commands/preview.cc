// `halfstep preview`.

#include <absl/strings/str_replace.h>

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/local/prober.h"
#include "cli/local/script_command.h"
#include "cli/render/display.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

struct PreviewOptions {
  ProbeOptions probe;
  int samples = 3;
};

std::string SequenceText(const v1::SampleSequence& sequence) {
  std::string text;
  for (const v1::TokenRun& run : sequence.runs())
    text += run.predicted() ? "⟦" + run.text() + "⟧" : run.text();
  // The margin keeps the data from passing for the program's own lines.
  return fmt::format("sample {}{}{}\n  | {}\n", sequence.sample() + 1,
                     sequence.part().empty() ? "" : ", ", Printable(sequence.part()),
                     absl::StrReplaceAll(PrintableLines(text), {{"\n", "\n  | "}}));
}

Status RunPreview(const GlobalOptions& global, const PreviewOptions& options) {
  if (IsScript(options.probe.job))
    return Invalid("`preview` is for job files; a script makes its own batches");
  HS_ASSIGN_OR_RETURN(Prober prober, OpenProber(global, options.probe));
  HS_ASSIGN_OR_RETURN(v1::Probe probe, prober.Prepare());
  probe.mutable_preview()->set_samples(options.samples);
  HS_ASSIGN_OR_RETURN(const v1::ProbeResult result, prober.Run(probe));
  if (global.json) {
    PrintJson(ToJson(result.data()));
    return OkStatus();
  }
  Print("What is predicted is in ⟦brackets⟧.\n");
  for (const v1::SampleSequence& sequence : result.data().sequences())
    Print(SequenceText(sequence));
  Print(DataSummaryText(result));
  return OkStatus();
}

}  // namespace

void AddPreviewCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.Add("preview", "Show a job's first samples as its model will see them", &RunPreview);
  AddProbeFlags(registry, command, options.probe);
  command.get_option("JOB")->description("The job file, in YAML or JSON");
  for (const char* flag : {"--checkpoint", "--device"})
    command.remove_option(command.get_option(flag));
  command.add_option("--samples", options.samples, "How many samples to show")
      ->check(CLI::Range(1, 100))
      ->capture_default_str();
}

}  // namespace halfstep::cli
