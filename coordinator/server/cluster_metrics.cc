#include "coordinator/server/cluster_metrics.h"

#include <absl/time/clock.h>

#include <algorithm>

#include "common/spec/spec.h"
#include "common/spec/words.h"
#include "coordinator/cluster/dispatch.h"

namespace halfstep::coordinator {
namespace {

constexpr absl::Duration kFinalStateMemory = absl::Hours(24);
constexpr absl::Duration kJoinMemory = absl::Hours(1);

absl::Time StateTime(const v1::Job& job) {
  return absl::FromUnixSeconds(job.state_time().seconds());
}

}  // namespace

ClusterMetrics::ClusterMetrics(prometheus::Registry& registry)
    : registry_(registry),
      series_(registry, {}),
      longest_wait_(series_.AddGauge("halfstep_queue_wait_seconds",
                                     "The longest that a job which is queued has been so.")) {
  for (const char* state : {"free", "busy", "cordoned"})
    workers_by_state_[state] =
        &series_.AddGauge("halfstep_workers", "Connected workers.", {{"state", state}});
  for (const v1::JobState state :
       {v1::JOB_STATE_QUEUED, v1::JOB_STATE_STARTING, v1::JOB_STATE_RUNNING, v1::JOB_STATE_PAUSED})
    jobs_by_state_[state] = &series_.AddGauge("halfstep_jobs", "Jobs that have not ended.",
                                              {{"state", WordFor(state)}});
}

void ClusterMetrics::ShowState(const v1::Job& job) {
  states_.erase(job.id());
  const absl::Time end =
      HasEnded(job.state()) ? StateTime(job) + kFinalStateMemory : absl::InfiniteFuture();
  if (end < absl::Now()) return;
  Lease& lease = states_.try_emplace(job.id(), registry_, LabelsOf(job)).first->second;
  lease.end = end;
  lease.series
      .AddGauge("halfstep_job_state", "Always 1. A job that has ended keeps it for a day.",
                {{"state", WordFor(job.state())}})
      .Set(1);
}

void ClusterMetrics::Observe(const v1::Job& job, const v1::Event& event) {
  if (event.has_state()) ShowState(job);
  if (HasEnded(job.state())) {
    jobs_.erase(job.id());
  } else if (!event.has_state()) {  // So a job that only waits has no other series.
    jobs_.try_emplace(job.id(), registry_, job).first->second.Observe(job, event);
  }
}

void ClusterMetrics::Observe(const StepMetrics& step_metrics) {
  if (const auto job = jobs_.find(step_metrics.job_id); job != jobs_.end())
    job->second.Observe(step_metrics);
}

void ClusterMetrics::OnWorkerJoined(const std::string& name) {
  if (std::ssize(joins_) >= int64_t{2} * kMaxWorkers && !joins_.contains(name)) return;
  Lease& lease =
      joins_.try_emplace(name, registry_, SeriesSet::Labels{{"worker", name}}).first->second;
  if (lease.counter == nullptr)
    lease.counter = &lease.series.AddCounter(
        "halfstep_joins_total", "A worker's connections. It goes an hour after the last.");
  lease.counter->Increment();
  lease.end = absl::Now() + kJoinMemory;
}

void ClusterMetrics::ShowArchive(const Archiver::Backlog& backlog) {
  if (archive_lag_ == nullptr) {
    archive_lag_ = &series_.AddGauge(
        "halfstep_archive_lag_seconds",
        "The age of the oldest checkpoint or export that has yet to be archived.");
    archive_failures_ = &series_.AddGauge("halfstep_archive_failing_jobs",
                                          "Jobs whose last copy to the archive failed.");
  }
  archive_lag_->Set(absl::ToDoubleSeconds(backlog.lag));
  archive_failures_->Set(static_cast<double>(backlog.failing_jobs));
}

void ClusterMetrics::Count(const Cluster& cluster, absl::Time now) {
  for (auto* leases : {&states_, &joins_})
    std::erase_if(*leases, [&](const auto& entry) { return entry.second.end < now; });
  std::map<std::string, double> counts;
  for (const v1::ListWorkersResponse listed = cluster.ListWorkers();
       const v1::Worker& worker : listed.workers())
    ++counts[!worker.job_id().empty() ? "busy" : worker.cordoned() ? "cordoned" : "free"];
  for (const auto& [state, gauge] : workers_by_state_) gauge->Set(counts[state]);
  for (const auto& [engine, demand] : MeasureDemand(cluster.jobs(), cluster.workers())) {
    auto& [needed, wanted] = demand_[engine];
    if (needed == nullptr) {
      needed = &series_.AddGauge(
          "halfstep_workers_needed",
          "The workers with which every job that is queued or running would have its minimum.",
          {{"engine", engine}});
      wanted = &series_.AddGauge(
          "halfstep_workers_wanted",
          "The most workers that the jobs which are queued or running could give work to.",
          {{"engine", engine}});
    }
    needed->Set(static_cast<double>(demand.needed));
    wanted->Set(static_cast<double>(demand.wanted));
  }
  const std::vector<const v1::Job*> jobs = cluster.jobs().LiveJobs();
  for (const auto& [state, gauge] : jobs_by_state_)
    gauge->Set(static_cast<double>(std::ranges::count(jobs, state, &v1::Job::state)));
  absl::Duration longest;
  for (const v1::Job* job : jobs) {
    if (job->state() == v1::JOB_STATE_QUEUED && job->has_state_time())
      longest = std::max(longest, now - StateTime(*job));
  }
  longest_wait_.Set(absl::ToDoubleSeconds(longest));
}

}  // namespace halfstep::coordinator
