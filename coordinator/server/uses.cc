#include "coordinator/server/uses.h"

#include <algorithm>

#include "common/spec/inputs.h"
#include "common/storage/folder.h"

namespace halfstep::coordinator {
namespace {

bool Overlap(const Path& one, const Path& other) {
  const Path a = FollowLinks(one).value_or(one);
  const Path b = FollowLinks(other).value_or(other);
  return IsWithin(a, b) || IsWithin(b, a);
}

}  // namespace

std::vector<Use> UsesOf(const Cluster& cluster) {
  std::vector<Use> uses;
  for (const v1::Job* job : cluster.jobs().LiveJobs())
    uses.push_back({job->id(), job->folder(), DataPaths(job->spec())});
  for (const v1::Job* job : cluster.jobs().AllJobs()) {
    // Its checkpoints lack the frozen weights, and it has exported nothing in their place.
    if (job->state() == v1::JOB_STATE_FAILED && !job->checkpoints().empty() &&
        job->progress().has_trained_parameters() && job->spec().model().has_pretrained())
      uses.push_back({job->id(), job->folder(), {job->spec().model().pretrained()}, true});
  }
  return uses;
}

Status CheckNotWritten(const Sandbox& sandbox, const std::vector<Use>& uses, const Path& path) {
  for (const Use& use : uses) {
    if (use.failed) continue;
    const JobFolder folder{sandbox.volume / use.folder};
    if (Overlap(path, folder.checkpoints()) || Overlap(path, folder.history()) ||
        Overlap(path, folder.tensorboard()) || Overlap(path, folder.remote_inputs()))
      return Error(StatusCode::kFailedPrecondition, "{} writes there, and has not ended", use.id);
  }
  return OkStatus();
}

Status CheckNotRead(const Sandbox& sandbox, const std::vector<Use>& uses, const Path& path,
                    const std::string& except) {
  if (std::error_code error; !std::filesystem::exists(path, error)) return OkStatus();
  for (const Use& use : uses) {
    for (const std::string& input : use.id == except ? std::vector<std::string>() : use.inputs) {
      if (std::ranges::any_of(sandbox.Expand(input).value_or(std::vector<Path>()),
                              [&](const Path& file) { return Overlap(path, file); }))
        return Error(
            StatusCode::kFailedPrecondition, "{} reads {}, and {}", use.id, input,
            use.failed ? "cannot be resumed without it; delete that job first" : "has not ended");
    }
  }
  return OkStatus();
}

}  // namespace halfstep::coordinator
