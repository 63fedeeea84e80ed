// `halfstep prepare`.

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/local/prober.h"
#include "cli/local/script_command.h"
#include "cli/render/display.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

struct PrepareOptions {
  ProbeOptions probe;
  std::string file;
};

Status RunPrepare(const GlobalOptions& global, const PrepareOptions& options) {
  if (IsScript(options.probe.job))
    return Invalid("`prepare` is for job files; a script makes its own batches");
  if (!global.coordinator.empty())
    return Invalid(
        "`prepare` works on this machine, and takes no --coordinator; `halfstep cp` copies its "
        "result to a cluster");
  if (!Path(options.file).has_filename()) return Invalid("--to must name a file");
  Prober prober(std::nullopt, options.probe);
  HS_ASSIGN_OR_RETURN(v1::Probe probe, prober.Prepare());
  v1::JobSpec& spec = *probe.mutable_spec();
  // The job may well be meant for the native engine, but only its data is read here.
  spec.set_engine(kTransformersEngine);
  spec.clear_workers();
  spec.clear_precision();
  spec.clear_drills();

  const Path train = options.file;
  const Path valid = Path(train).replace_extension(".valid" + train.extension().string());
  std::error_code error;
  probe.mutable_prepare()->set_train_file(std::filesystem::absolute(train, error));
  if (!spec.data().valid().empty())
    probe.mutable_prepare()->set_valid_file(std::filesystem::absolute(valid, error));
  HS_ASSIGN_OR_RETURN(const v1::ProbeResult result, prober.Run(probe));

  Json data = {{"train", train.string()}};
  if (!spec.data().valid().empty()) data["valid"] = valid.string();
  if (spec.data().has_valid_fraction()) data["valid_fraction"] = spec.data().valid_fraction();
  if (!spec.data().tokenizer().empty()) data["tokenizer"] = spec.data().tokenizer();
  data["sequence_length"] = result.spec().data().sequence_length();
  if (global.json) {
    Json json = ToJson(result.data());
    json["data"] = data;
    PrintJson(json);
  } else {
    Print(fmt::format("{}To train on the tokens, give the job\n  data: {}\n",
                      DataSummaryText(result), Printable(Dump(data))));
  }
  return OkStatus();
}

}  // namespace

void AddPrepareCommand(CommandRegistry& registry) {
  const auto [command, options] = registry.Add(
      "prepare", "Tokenise a job's data into a file that the native engine trains on", &RunPrepare);
  AddJobFile(command, options.probe.job, options.probe.overrides);
  command
      .add_option("--to", options.file,
                  "The token file. Any data.valid goes beside it, with .valid in its name.")
      ->required()
      ->type_name("FILE");
  AddTrustFlag(command, options.probe.worker);
  registry.AddJsonFlag(command, "Print JSON, for scripts");
}

}  // namespace halfstep::cli
