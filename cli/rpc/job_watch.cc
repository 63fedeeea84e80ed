#include "cli/rpc/job_watch.h"

#include <absl/time/clock.h>

#include "cli/render/display.h"
#include "cli/render/follower.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

// Only workers can check a model and its data, and they do so first. So a job that starts at once
// is given a moment to be refused, while its author is still looking.
StatusOr<v1::Job> AwaitChecks(Connection& connection, v1::Job job) {
  const absl::Time deadline = absl::Now() + absl::Seconds(3);
  while (job.state() == v1::JOB_STATE_STARTING && absl::Now() < deadline) {
    absl::SleepFor(absl::Milliseconds(20));
    HS_ASSIGN_OR_RETURN(job, connection.Get(job.id()));
  }
  return job;
}

}  // namespace

Status FollowJob(Connection& connection, const std::string& job, int64_t after_index, bool json) {
  v1::Job last;
  Follower follower(json);
  HS_RETURN_IF_ERROR(connection.Watch(job, after_index, [&](const v1::WatchJobResponse& update) {
    follower.Show(update);
    last = update.job();
    return true;
  }));
  follower.ClearBar();
  HS_RETURN_IF_ERROR(Outcome(last));
  if (!json)
    Print(Printable(fmt::format("{0} succeeded; its model is in {1}/model on the volume, and "
                                "`halfstep export {0} --to DIR` downloads it",
                                last.id(), last.folder())) +
          "\n");
  return OkStatus();
}

Status AnnounceJob(Connection& connection, v1::Job job, const Announcement& how) {
  HS_ASSIGN_OR_RETURN(job, AwaitChecks(connection, job));
  Print((how.json ? Dump(ToJson(job)) : Printable(job.id())) + "\n");
  if (how.watch) return FollowJob(connection, job.id(), how.after_index, how.json);
  if (job.state() == v1::JOB_STATE_QUEUED) Remark(job.reason());
  return job.state() == v1::JOB_STATE_FAILED ? Outcome(job) : OkStatus();
}

}  // namespace halfstep::cli
