#include "coordinator/server/job_commands.h"

#include <absl/cleanup/cleanup.h>
#include <fmt/format.h>

#include <random>

#include "common/process/log.h"
#include "common/remote_names.h"
#include "common/spec/inputs.h"
#include "common/spec/words.h"
#include "coordinator/archive/remote_inputs.h"
#include "coordinator/store/volume.h"

namespace halfstep::coordinator {
namespace {

// Workers check again, but could not tell the caller at once.
Status CheckInputs(const Sandbox& sandbox, const v1::JobSpec& spec) {
  for (const std::string& path : DataPaths(spec)) {
    if (IsOnRemotes(path, sandbox.remotes)) continue;
    if (sandbox.confines() && IsUrl(path))
      return Invalid(
          "{} is a URL, which jobs may not read here; `halfstep cp` puts files on the volume",
          path);
    HS_ASSIGN_OR_RETURN(const Path located, sandbox.LocateInput(path));
    if (std::error_code error;
        HasRemoteName(path) &&
        !std::filesystem::exists(sandbox.Expand(path).value_or(std::vector{located}).front(),
                                 error))
      return Invalid("{} is neither a file nor under a remote that --data-remote lists{}{}", path,
                     sandbox.remotes.empty() ? "" : ": ", fmt::join(sandbox.remotes, ", "));
  }
  return OkStatus();
}

// Refuses to take a job's model from under another job that starts from it.
Status CheckModelIsUnused(EventLoop& loop, const Caller& caller, const std::string& name) {
  HS_ASSIGN_OR_RETURN(const v1::WatchJobResponse read, loop.Read(caller, name, 0, 0));
  if (!caller.MayChange(read.job().owner())) return OkStatus();  // The core says why not.
  const JobFolder folder{loop.sandbox().volume / read.job().folder()};
  HS_RETURN_IF_ERROR(CheckNotRead(loop.sandbox(), loop.Uses(), folder.adapter(), read.job().id()));
  return CheckNotRead(loop.sandbox(), loop.Uses(), folder.model(), read.job().id());
}

template <typename Request>
Request About(const std::string& job_id) {
  Request request;
  request.set_job(ById(job_id));
  return request;
}

class ClusterSite final : public Site {
 public:
  explicit ClusterSite(EventLoop& loop) : loop_(loop) {}

  bool is_cluster() const override { return true; }
  std::shared_ptr<const Overview> Look() override { return loop_.board().Read(); }
  JobFolder FolderOf(const v1::Job& job) const override {
    return {loop_.sandbox().volume / job.folder()};
  }
  std::string ResumeCommand(const v1::Job& job) const override {
    return "halfstep resume " + job.id();
  }

  Status Order(const Caller& caller, const std::string& id, PageCommand command) override {
    const absl::Cleanup refresh = [&] { loop_.board().Invalidate(); };
    switch (command) {
      case PageCommand::kPause:
        return loop_.Order(caller, &Cluster::Pause, About<v1::PauseJobRequest>(id)).status();
      case PageCommand::kResume:
        return ResumeJob(loop_, caller, About<v1::ResumeJobRequest>(id)).status();
      case PageCommand::kCheckpoint:
        return loop_.Order(caller, &Cluster::Checkpoint, About<v1::CheckpointJobRequest>(id))
            .status();
      default:
        return loop_.Order(caller, &Cluster::Cancel, About<v1::CancelJobRequest>(id)).status();
    }
  }

 private:
  EventLoop& loop_;
};

}  // namespace

StatusOr<v1::SubmitJobResponse> SubmitJob(EventLoop& loop, const Caller& caller,
                                          const v1::SubmitJobRequest& request) {
  const Sandbox sandbox = loop.sandbox().For(caller.owner);
  HS_RETURN_IF_ERROR(CheckInputs(sandbox, request.spec()));
  // The core refuses a folder that is not the caller's, and what is there is not theirs to learn.
  if (const JobFolder folder{sandbox.volume / request.folder()};
      !request.folder().empty() &&
      (caller.owner.empty() || IsWithin(folder.root, sandbox.home()))) {
    HS_RETURN_IF_ERROR(CheckWritable(sandbox, folder));
    HS_RETURN_IF_ERROR(CheckFolderIsFree(folder));
  }
  return loop.Order(caller, &Cluster::Submit, request);
}

StatusOr<v1::ResumeJobResponse> ResumeJob(EventLoop& loop, const Caller& caller,
                                          const v1::ResumeJobRequest& request) {
  HS_RETURN_IF_ERROR(CheckModelIsUnused(loop, caller, request.job()));
  return loop.Order(caller, &Cluster::Resume, request);
}

StatusOr<v1::ExportJobResponse> ExportJob(EventLoop& loop, const Caller& caller,
                                          const v1::ExportJobRequest& request) {
  HS_RETURN_IF_ERROR(CheckModelIsUnused(loop, caller, request.job()));
  return loop.Order(caller, &Cluster::Export, request);
}

StatusOr<v1::DeleteJobResponse> DeleteJob(EventLoop& loop, const Caller& caller,
                                          const v1::DeleteJobRequest& request) {
  HS_RETURN_IF_ERROR(CheckModelIsUnused(loop, caller, request.job()));
  HS_ASSIGN_OR_RETURN(v1::DeleteJobResponse response,
                      loop.Order(caller, &Cluster::Delete, request));
  const v1::Job& job = response.job();
  Log(Severity::kInfo, "deleted {} ({}), and its files in {}, by {}", job.id(), job.spec().name(),
      job.folder(), caller.name);
  const Status removed = RemoveJobFiles(loop.sandbox(), job);
  if (removed.ok()) return response;
  return Error(StatusCode::kInternal, "{} is forgotten, but some of its files are left: {}",
               job.id(), Message(removed));
}

StatusOr<v1::CordonWorkerResponse> CordonWorker(EventLoop& loop, const Caller& caller,
                                                const v1::CordonWorkerRequest& request) {
  HS_ASSIGN_OR_RETURN(v1::CordonWorkerResponse response,
                      loop.Order(caller, &Cluster::Cordon, request));
  Log(Severity::kInfo, "{} {}, by {}", request.lift() ? "uncordoned" : "cordoned", request.worker(),
      caller.name);
  return response;
}

// Each call that waits has a worker or the promise of one, which bounds them.
StatusOr<v1::ProbeResult> RunProbe(EventLoop& loop, const Caller& caller, v1::Probe probe,
                                   const std::function<bool()>& is_wanted) {
  const Sandbox sandbox = loop.sandbox().For(caller.owner);
  const Path copies = sandbox.home() / fmt::format("remote-inputs-{:08x}", std::random_device()());
  const std::vector<RemoteInput> inputs =
      probe.has_spec() ? LocalizeInputs(*probe.mutable_spec(), sandbox.remotes, copies)
                       : std::vector<RemoteInput>();
  const absl::Cleanup remove = [&] {
    if (!inputs.empty()) RemoveTree(copies).IgnoreError();
  };
  HS_RETURN_IF_ERROR(
      FetchInputs(Rclone(RcloneScratch(sandbox), is_wanted), inputs, sandbox.remotes));
  HS_ASSIGN_OR_RETURN(const int64_t number, loop.Order(caller, &Cluster::StartProbe, probe));
  std::optional<StatusOr<v1::ProbeResult>> result;
  while (!result) {
    absl::SleepFor(absl::Milliseconds(100));
    result = loop.Call([&](Cluster& cluster, Context& context) {
      auto ended = is_wanted() ? cluster.probes().Peek(number)
                               : absl::UnavailableError("the call was cancelled");
      if (ended) cluster.probes().Forget(context, number);
      return ended;
    });
  }
  return *std::move(result);
}

std::unique_ptr<Site> MakeClusterSite(EventLoop& loop) {
  return std::make_unique<ClusterSite>(loop);
}

}  // namespace halfstep::coordinator
