// `halfstep export`.

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/rpc/file_transfer.h"
#include "cli/rpc/job_control.h"
#include "common/storage/folder.h"
#include "common/storage/model_files.h"

namespace halfstep::cli {
namespace {

struct ExportOptions {
  ControlOptions control;
  std::string folder;  // Where to download the model; empty to leave it on the volume.
};

Status RunExport(Connection& connection, const GlobalOptions& global,
                 const ExportOptions& options) {
  ControlResult result;
  HS_ASSIGN_OR_RETURN(result.job, connection.Get(options.control.job));
  const v1::Job& job = result.job;
  std::optional<int64_t> step;
  // To write it again would take a worker.
  Path weights = JobFolder{job.folder()}.model() / kWeightsFile;
  for (const v1::ExportedFile& file : job.exported_files()) {
    if (file.name().ends_with(".safetensors")) weights.replace_filename(file.name());
  }
  if (job.state() == v1::JOB_STATE_SUCCEEDED &&
      RemoteVolume(connection).Stat(weights).value_or(v1::FileInfo())) {
    step = job.has_exported_step() ? job.exported_step() : job.progress().step();
  } else {
    HS_ASSIGN_OR_RETURN(result,
                        SendAndAwait(connection, options.control,
                                     {[&](const std::string& id) { return connection.Export(id); },
                                      [](const v1::Job& now) { return now.pending().export_(); },
                                      v1::WARNING_KIND_EXPORT_FAILED}));
  }
  for (const v1::Event& event : result.events) {
    if (event.has_export_()) step = event.export_().step();
  }
  if (!step && !options.control.no_wait)
    return Error(StatusCode::kAborted, "{} {} before it could export{}", job.id(),
                 StateAndStep(job), job.reason().empty() ? "" : ": " + job.reason());
  const bool downloads = !options.folder.empty();
  if (downloads) HS_RETURN_IF_ERROR(DownloadModel(connection, job, options.folder));
  PrintControlResult(
      job, options.control, global.json,
      fmt::format("has the model of step {} in {}", step.value_or(0),
                  downloads ? options.folder : job.folder() + "/model on the volume"));
  return OkStatus();
}

}  // namespace

void AddExportCommand(CommandRegistry& registry) {
  const auto [command, options] = registry.AddRemote(
      "export", "Write the model as it is now, or as the newest checkpoint has it", &RunExport);
  AddControlFlags(command, options.control);
  command.add_option("--to", options.folder, "Then download it into this folder")
      ->type_name("DIR")
      ->excludes("--no-wait");
}

}  // namespace halfstep::cli
