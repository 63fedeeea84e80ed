#pragma once

#include <map>
#include <string>

#include "coordinator/archive/archiver.h"
#include "coordinator/cluster/cluster.h"
#include "coordinator/server/job_metrics.h"

namespace halfstep::coordinator {

// The coordinator's Prometheus series. When a job ends its own go away, but for its state, which
// stays for a day. For one thread at a time.
class ClusterMetrics {
 public:
  // Adds the cluster's series to `registry`, which must outlive this object.
  explicit ClusterMetrics(prometheus::Registry& registry);

  // Updates the series of `job` from `event`, or drops them if the job has ended.
  void Observe(const v1::Job& job, const v1::Event& event);
  // Adds one attempt's timings to the series of its job, if that has any.
  void Observe(const StepMetrics& step_metrics);
  // Sets halfstep_job_state for `job`.
  void ShowState(const v1::Job& job);
  // Drops halfstep_job_state for the deleted job `job_id`.
  void Forget(const std::string& job_id) { states_.erase(job_id); }
  // Counts a connection of the worker `name` in halfstep_joins_total.
  void OnWorkerJoined(const std::string& name);
  // Sets the series of the archive, which exist only from the first call on.
  void ShowArchive(const Archiver::Backlog& backlog);
  // Recounts the workers and jobs of `cluster`, and drops the series that have expired by `now`.
  void Count(const Cluster& cluster, absl::Time now);

 private:
  // Series that go away at a time.
  struct Lease {
    Lease(prometheus::Registry& registry, SeriesSet::Labels labels)
        : series(registry, std::move(labels)) {}

    SeriesSet series;
    absl::Time end = absl::InfiniteFuture();
    prometheus::Counter* counter = nullptr;
  };

  prometheus::Registry& registry_;
  SeriesSet series_;
  prometheus::Gauge& longest_wait_;
  prometheus::Gauge* archive_lag_ = nullptr;
  prometheus::Gauge* archive_failures_ = nullptr;
  std::map<std::string, std::pair<prometheus::Gauge*, prometheus::Gauge*>> demand_;  // By engine.
  std::map<std::string, prometheus::Gauge*> workers_by_state_;
  std::map<v1::JobState, prometheus::Gauge*> jobs_by_state_;
  std::map<std::string, JobMetrics> jobs_;
  std::map<std::string, Lease> states_;  // By job.
  std::map<std::string, Lease> joins_;   // By worker.
};

}  // namespace halfstep::coordinator
