// `halfstep export`.

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/rpc/file_transfer.h"
#include "cli/rpc/job_control.h"
#include "common/spec/spec.h"
#include "common/spec/words.h"
#include "common/storage/folder.h"
#include "common/storage/model_files.h"

namespace halfstep::cli {
namespace {

struct ExportOptions {
  ControlOptions control;
  std::string folder;  // Where to download the model; empty to leave it on the volume.
  std::optional<int64_t> step;
  bool best = false;
  WorkerOptions worker;  // For a run folder.
};

v1::ExportJobRequest RequestFor(const std::string& id, const ExportOptions& options) {
  v1::ExportJobRequest request;
  request.set_job(id);
  if (options.step) request.set_step(*options.step);
  if (options.best) request.set_best(true);
  return request;
}

// `place` says where the job's model/ folder is, for people.
Status Export(Connection& connection, const GlobalOptions& global, const ExportOptions& options,
              const std::string& place = "") {
  ControlResult result;
  HS_ASSIGN_OR_RETURN(result.job, connection.Get(options.control.job));
  const v1::Job& job = result.job;
  std::optional<int64_t> step;
  // To write it again would take a worker.
  Path weights = JobFolder{job.folder()}.model() / kWeightsFile;
  for (const v1::ExportedFile& file : job.exported_files()) {
    if (file.name().ends_with(".safetensors")) weights.replace_filename(file.name());
  }
  const bool has_result =
      job.state() == v1::JOB_STATE_SUCCEEDED && !job.export_source().is_chosen();
  if (has_result && !options.step && !options.best &&
      RemoteVolume(connection).Stat(weights).value_or(v1::FileInfo())) {
    step = job.has_exported_step() ? job.exported_step() : job.progress().step();
  } else {
    HS_ASSIGN_OR_RETURN(result,
                        SendAndAwait(connection, options.control,
                                     {[&](const std::string& id) {
                                        return connection.Export(RequestFor(id, options));
                                      },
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
  const JobFolder folder{job.folder()};
  if (downloads) HS_RETURN_IF_ERROR(DownloadModel(connection, folder.model(), options.folder));
  if (downloads && !job.adapter_files().empty())
    HS_RETURN_IF_ERROR(
        DownloadModel(connection, folder.adapter(), JobFolder{options.folder}.adapter()));
  PrintControlResult(job, options.control, global.json,
                     fmt::format("has the model of step {} in {}", step.value_or(0),
                                 downloads        ? options.folder
                                 : !place.empty() ? place
                                                  : job.folder() + "/model on the volume"));
  return OkStatus();
}

// A run that has ended has no coordinator, so this starts one, and the workers for one export.
Status ExportFromRunFolder(const GlobalOptions& global, ExportOptions options) {
  if (options.control.no_wait)
    return Invalid("--no-wait is for a cluster, not a run folder; leave it out");
  const Path folder = options.control.job;
  HS_ASSIGN_OR_RETURN(const std::unique_ptr<LocalCluster> cluster, LocalCluster::Start(folder));
  Connection connection(cluster->address());
  HS_ASSIGN_OR_RETURN(const v1::ListJobsResponse listed, connection.ListJobs());
  const auto job = std::ranges::find(listed.jobs(), ".", &v1::Job::folder);
  if (job == listed.jobs().end() || job->spec().has_script() || job->checkpoints().empty())
    return Invalid("{} has no checkpoint of a job file", folder.string());
  // The job of a run that was killed would go on training.
  if (!HasStopped(job->state()))
    HS_RETURN_IF_ERROR(connection.Cancel(ById(job->id()), /*skip_checkpoint=*/true).status());
  const int count = IsSplit(job->spec()) ? job->spec().workers().min() : 1;
  HS_ASSIGN_OR_RETURN(const std::vector<std::string> flags,
                      WorkerFlags({job->engine(), job->engine_reason()}, options.worker, count));
  HS_RETURN_IF_ERROR(cluster->AddWorkers(count, flags));
  options.control.job = ById(job->id());
  return Export(connection, global, options, JobFolder{folder}.model());
}

Status RunExport(const GlobalOptions& global, const ExportOptions& options) {
  if (global.coordinator.empty() && LocalCluster::IsRunFolder(options.control.job))
    return ExportFromRunFolder(global, options);
  if (options.worker.trusts_remote_code)
    return Invalid(
        "--trust-remote-code is for a run folder; on a cluster it is a flag of the workers");
  HS_ASSIGN_OR_RETURN(Connection connection, Connect(global));
  return Export(connection, global, options);
}

}  // namespace

void AddExportCommand(CommandRegistry& registry) {
  const auto [command, options] = registry.Add(
      "export", "Write the model as it is now, or as the newest checkpoint has it", &RunExport);
  registry.AddGlobalFlags(command);
  AddControlFlags(command, options.control);
  command.get_option("JOB")->description(
      "A job's id or name; or the folder of a run that has ended");
  command.add_option("--step", options.step, "Take the weights of this checkpoint")->type_name("N");
  command
      .add_flag("--best", options.best,
                "Take the weights of the checkpoint with the best validation score")
      ->excludes("--step");
  AddTrustFlag(command, options.worker);
  command.add_option("--to", options.folder, "Then download it into this folder")
      ->type_name("DIR")
      ->excludes("--no-wait");
}

}  // namespace halfstep::cli
