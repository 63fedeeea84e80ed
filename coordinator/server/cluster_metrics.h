#pragma once

#include <map>
#include <string>

#include "common/process/metrics.h"
#include "coordinator/core/cluster.h"
#include "coordinator/server/segment_metrics.h"

namespace halfstep::coordinator {

// The coordinator's Prometheus series. A job's own go away when it ends. For one thread.
class ClusterMetrics {
 public:
  explicit ClusterMetrics(prometheus::Registry& registry);

  void Observe(const v1::Job& job, const v1::Event& event);
  void Count(const Cluster& cluster);

 private:
  struct JobSeries {
    JobSeries(prometheus::Registry& registry, const v1::Job& job);

    SeriesSet series;
    AttemptMetrics attempts;
    prometheus::Gauge& validation_loss;
    prometheus::Gauge& checkpoint_step;
    prometheus::Gauge& underflow;
    prometheus::Counter& rollbacks;
    prometheus::Counter& divergences;
    prometheus::Gauge& generation;
    prometheus::Gauge& workers;
    SegmentMetrics segments;
    std::map<v1::Cause, prometheus::Counter*> faults;
    std::map<v1::WarningKind, prometheus::Counter*> warnings;
  };

  prometheus::Registry& registry_;
  SeriesSet series_;
  prometheus::Gauge& free_workers_;
  prometheus::Gauge& busy_workers_;
  prometheus::Gauge& cordoned_workers_;
  std::map<v1::JobState, prometheus::Gauge*> jobs_by_state_;
  std::map<std::string, JobSeries> jobs_;
};

}  // namespace halfstep::coordinator
