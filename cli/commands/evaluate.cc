// `halfstep evaluate`.

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/local/prober.h"
#include "cli/local/script_command.h"
#include "cli/render/display.h"
#include "common/spec/spec.h"
#include "common/storage/model_files.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

struct EvaluateOptions {
  ProbeOptions probe;
  std::string model;  // In place of the job's own.
};

Status Score(const GlobalOptions& global, Prober& prober, const v1::Probe& probe) {
  HS_ASSIGN_OR_RETURN(const v1::ProbeResult result, prober.Run(probe));
  Json json = ToJson(result.evaluation());
  json.erase("step");
  global.json
      ? PrintJson(json)
      : Print(Printable(fmt::format("{}, over {} targets", ValidationText(result.evaluation()),
                                    Thousands(static_cast<double>(result.evaluation().tokens())))) +
              "\n");
  return OkStatus();
}

// The model that `spec` starts from, which a preference is measured against.
void SetReference(const v1::JobSpec& spec, v1::Probe& probe) {
  v1::EvaluateProbe& evaluate = *probe.mutable_evaluate();
  if (probe.spec().model().pretrained() != spec.model().pretrained())
    *evaluate.mutable_reference() = ResolveProbeSpec(spec).value_or(spec).model();
}

Status RunEvaluate(const GlobalOptions& global, const EvaluateOptions& options) {
  if (IsScript(options.probe.job))
    return Invalid("`evaluate` is for job files; a script scores its own model");
  if (std::optional<ClusterJob> named = FindClusterJob(global, options.probe)) {
    HS_ASSIGN_OR_RETURN(v1::Probe probe, named->prober.PrepareForJob(named->job));
    if (!options.model.empty()) probe.clear_checkpoint();
    if (!options.model.empty()) UseTrainedModel(options.model, *probe.mutable_spec());
    SetReference(named->job.spec(), probe);
    return Score(global, named->prober, probe);
  }
  HS_ASSIGN_OR_RETURN(Prober prober, OpenProber(global, options.probe));
  HS_ASSIGN_OR_RETURN(v1::Probe probe, prober.Prepare());
  if (std::error_code error;
      !probe.spec().has_data() && std::filesystem::is_directory(options.probe.job, error))
    return Invalid(
        "{} is a folder, which names no data; give a job file and then the folder, or a job's id",
        options.probe.job);
  const v1::JobSpec own = probe.spec();
  if (!options.model.empty()) {
    const Path model = ModelIn(options.model);
    UseTrainedModel(NamesCluster(global) ? model : RealPath(model).value_or(model),
                    *probe.mutable_spec());
  }
  SetReference(own, probe);
  return Score(global, prober, probe);
}

}  // namespace

void AddEvaluateCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.Add("evaluate", "Score a model on a job's validation data", &RunEvaluate);
  AddProbeFlags(registry, command, options.probe);
  command.get_option("JOB")->description(
      "A job file, for the model that it starts from; or a job's name, for the one that it has "
      "trained");
  command
      .add_option("MODEL,--model", options.model,
                  "Score this one instead: a folder, or a name on the hub")
      ->excludes("--checkpoint");
}

}  // namespace halfstep::cli
