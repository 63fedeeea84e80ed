#include "cli/local/prober.h"

#include <absl/cleanup/cleanup.h>
#include <absl/time/clock.h>

#include <cstdlib>

#include "cli/local/script_command.h"
#include "cli/render/display.h"
#include "cli/rpc/upload_advice.h"
#include "common/spec/amendment.h"
#include "common/spec/spec.h"
#include "common/storage/folder.h"

namespace halfstep::cli {

StatusOr<v1::Probe> Prober::Prepare() {
  if (!IsScript(options_.job))
    return ProbeOf(options_.job, ReadProbeFile(options_.job, options_.overrides));
  HS_ASSIGN_OR_RETURN(const std::string text, StartLocally());
  return ProbeOf(options_.job, ParseJobText(text, options_.overrides, Path(options_.job).stem(),
                                            /*for_probe=*/true));
}

StatusOr<v1::Probe> Prober::PrepareForModel() {
  return ProbeOf("", JobOfModel(options_.job, options_.overrides));
}

StatusOr<v1::Probe> Prober::ProbeOf(const Path& file, StatusOr<JobFile> job) {
  HS_RETURN_IF_ERROR(job.status());
  for (const std::string& note : job->notes) Remark(note);
  v1::Probe probe;
  probe.set_checkpoint(options_.checkpoint);
  const bool is_local = !connection_ || local_ != nullptr;
  HS_RETURN_IF_ERROR(is_local ? AnchorPaths(file, job->spec)
                              : CheckDataIsOnVolume(*connection_, file, job->spec));
  if (is_local && !options_.checkpoint.empty()) {
    const StatusOr<Path> path = RealPath(options_.checkpoint);
    if (!path.ok()) return Invalid("--checkpoint: {}", Message(path.status()));
    probe.set_checkpoint(*path);
  }
  *probe.mutable_spec() = std::move(job->spec);
  return probe;
}

StatusOr<v1::Probe> Prober::PrepareForJob(const v1::Job& job) {
  if (job.spec().has_script())
    return Invalid("{} is a script's job, which only that script can run", job.id());
  HS_ASSIGN_OR_RETURN(const v1::Amendment amendment, ReadAmendment(options_.overrides));
  v1::Probe probe;
  HS_ASSIGN_OR_RETURN(*probe.mutable_spec(), Amend(job.spec(), amendment));
  const JobFolder folder{job.folder()};
  if (!options_.checkpoint.empty()) {
    probe.set_checkpoint(options_.checkpoint);
  } else if (job.has_exported_step() &&
             (job.state() == v1::JOB_STATE_SUCCEEDED || job.checkpoints().empty())) {
    UseTrainedModel(folder.model().lexically_normal(), *probe.mutable_spec());
  } else if (!job.checkpoints().empty()) {
    probe.set_checkpoint(folder.checkpoint(*job.checkpoints().rbegin()).lexically_normal());
  } else {
    return Error(StatusCode::kFailedPrecondition,
                 "{0} has saved no weights yet; `halfstep checkpoint {0}` saves them", job.id());
  }
  return probe;
}

StatusOr<v1::ProbeResult> Prober::Run(v1::Probe probe) {
  HS_ASSIGN_OR_RETURN(const v1::JobSpec resolved, ResolveProbeSpec(probe.spec()));
  const bool needs_weights = !probe.has_preview() && !probe.has_prepare();
  if (!connection_ && needs_weights) HS_RETURN_IF_ERROR(DownloadModels(probe.spec()));
  probe.set_may_decline(true);
  v1::ProbeResult result;
  if (!after_refusal_) {
    HS_ASSIGN_OR_RETURN(
        result, RunOn(EngineByKeys(resolved).value_or(EngineChoice{kNativeEngine, ""}), probe));
    if (result.has_declined()) after_refusal_ = AfterRefusal(result.declined());
  }
  if (after_refusal_) {
    probe.mutable_spec()->set_engine(kTransformersEngine);
    StatusOr<v1::ProbeResult> second = RunOn(*after_refusal_, probe);
    if (absl::IsFailedPrecondition(second.status()))
      return Invalid("{}. And {}", after_refusal_->reason, Message(second.status()));
    HS_ASSIGN_OR_RETURN(result, std::move(second));
  }
  for (const std::string& what : result.slow_paths()) Remark(what);
  return result;
}

StatusOr<v1::ProbeResult> Prober::RunOn(const EngineChoice& choice, const v1::Probe& probe) {
  const bool lacks_worker = !connection_ || (local_ && !script_ && local_engine_ != choice.engine);
  if (lacks_worker) {
    HS_ASSIGN_OR_RETURN(const std::vector<std::string> flags,
                        WorkerFlags(choice, options_.worker, 1));
    HS_RETURN_IF_ERROR(StartLocally(flags).status());
    local_engine_ = choice.engine;
  }
  return connection_->RunProbe(probe);
}

StatusOr<std::string> Prober::StartLocally(const std::vector<std::string>& flags) {
  std::error_code error;
  std::string folder = std::filesystem::temp_directory_path(error) / "halfstep-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return ErrnoError("cannot make a temporary folder");
  // Probes store nothing. So it can go at once, and is not left behind however this ends.
  const absl::Cleanup remove = [&] { RemoveTree(folder).IgnoreError(); };
  HS_ASSIGN_OR_RETURN(local_, LocalCluster::Start(folder));
  std::string job;
  if (IsScript(options_.job)) {
    script_ = std::make_unique<ScriptWorkers>(
        *local_,
        ScriptOptions{options_.job, options_.script_arguments, 1, options_.worker.threads,
                      options_.worker.device},
        [](const std::string& line) { Remark(line); });
    HS_ASSIGN_OR_RETURN(job, script_->Start());
  } else {
    HS_RETURN_IF_ERROR(local_->AddWorkers(1, flags));
  }
  connection_.emplace(local_->address());
  for (const absl::Time deadline = absl::Now() + absl::Seconds(300); absl::Now() < deadline;) {
    const StatusOr<v1::ListWorkersResponse> joined = connection_->ListWorkers();
    if (joined.ok() && !joined->workers().empty()) return job;
    if (!script_ && !local_->HasLiveWorker())
      return Error(StatusCode::kAborted, "the worker could not start: {}",
                   LastLineOf(local_->LogOf("worker-0")));
    absl::SleepFor(absl::Milliseconds(10));
  }
  return absl::UnavailableError("the worker did not join; try `halfstep doctor`");
}

void UseTrainedModel(const std::string& pretrained, v1::JobSpec& spec) {
  v1::ModelSpec model;
  model.set_pretrained(pretrained);
  if (spec.model().has_generator()) model.set_generator(spec.model().generator());
  *spec.mutable_model() = std::move(model);
  spec.clear_optimizer();  // Its groups may name parameters that the model no longer has.
  spec.clear_schedule();
}

}  // namespace halfstep::cli
