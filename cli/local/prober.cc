#include "cli/local/prober.h"

#include <absl/cleanup/cleanup.h>
#include <absl/time/clock.h>

#include <cstdlib>

#include "cli/local/script_command.h"
#include "cli/render/display.h"
#include "cli/rpc/upload_advice.h"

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

StatusOr<v1::ProbeResult> Prober::Run(const v1::Probe& probe) {
  if (!connection_) HS_RETURN_IF_ERROR(StartLocally().status());
  HS_ASSIGN_OR_RETURN(v1::ProbeResult result, connection_->RunProbe(probe));
  for (const std::string& what : result.slow_paths()) Remark(what);
  return result;
}

StatusOr<std::string> Prober::StartLocally() {
  std::error_code error;
  std::string folder = std::filesystem::temp_directory_path(error) / "halfstep-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return ErrnoError("cannot make a temporary folder");
  // Probes store nothing. So it can go at once, and is not left behind however this ends.
  const absl::Cleanup remove = [&] { RemoveTree(folder).IgnoreError(); };
  HS_ASSIGN_OR_RETURN(local_, LocalCluster::Start(folder));
  std::string job;
  if (IsScript(options_.job)) {
    script_ = std::make_unique<ScriptWorkers>(*local_,
                                              ScriptOptions{options_.job, options_.script_arguments,
                                                            1, options_.threads, options_.device},
                                              [](const std::string& line) { Remark(line); });
    HS_ASSIGN_OR_RETURN(job, script_->Start());
  } else {
    std::vector<std::string> flags = {"--device", options_.device};
    if (options_.threads > 0)
      flags.insert(flags.end(), {"--threads", std::to_string(options_.threads)});
    HS_RETURN_IF_ERROR(local_->AddWorkers(1, flags));
  }
  connection_.emplace(local_->address());
  for (const absl::Time deadline = absl::Now() + absl::Seconds(60); absl::Now() < deadline;) {
    const StatusOr<v1::ListWorkersResponse> joined = connection_->ListWorkers();
    if (joined.ok() && !joined->workers().empty()) return job;
    absl::SleepFor(absl::Milliseconds(10));
  }
  return absl::UnavailableError("the worker did not join; try `halfstep doctor`");
}

}  // namespace halfstep::cli
