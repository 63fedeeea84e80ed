#pragma once

#include <absl/time/time.h>

#include <map>
#include <set>

#include "common/process/metrics.h"
#include "coordinator/effects.h"
#include "coordinator/server/segment_metrics.h"

namespace halfstep::coordinator {

// A scale that dips for one attempt stays in halfstep_loss_scale_min for this long.
inline constexpr absl::Duration kDipMemory = absl::Minutes(2);
// The most workers that get a straggler label of their own. The rest share "(others)".
inline constexpr size_t kMaxStragglerLabels = 64;

// Returns the labels of every series of `job`. The label `job` itself is Prometheus's own, for the
// scrape target.
inline SeriesSet::Labels LabelsOf(const v1::Job& job) {
  return {{"job_id", job.id()}, {"job_name", job.spec().name()}};
}

// The series of one job that is at work. For one thread at a time.
class JobMetrics {
 public:
  // Adds the series of `job` to `registry`, until this object is destroyed.
  JobMetrics(prometheus::Registry& registry, const v1::Job& job);

  // Updates the series from `event`, the latest in the history of `job`.
  void Observe(const v1::Job& job, const v1::Event& event);
  // Adds one attempt's phase times, operations and straggler lag.
  void Observe(const StepMetrics& step_metrics);

 private:
  void ObserveScale(absl::Time time, double scale);
  void ObserveQuietFaults(const v1::Job& job, const v1::Event& event);
  void ObserveValidation(const v1::ValidationEvent& validation);

  SeriesSet series_;
  AttemptMetrics attempts_;
  SegmentMetrics segments_;
  prometheus::Gauge& min_scale_;
  prometheus::Gauge& max_scale_;
  prometheus::Gauge& total_steps_;
  prometheus::Gauge& validation_loss_;
  prometheus::Gauge& checkpoint_step_;
  prometheus::Gauge& checkpoint_time_;
  prometheus::Gauge& underflow_;
  prometheus::Gauge& generation_;
  prometheus::Gauge& workers_;
  prometheus::Gauge& peak_flops_;
  prometheus::Counter& operations_;
  prometheus::Counter& applied_seconds_;
  prometheus::Counter& rollbacks_;
  prometheus::Counter& divergences_;
  prometheus::Counter& spikes_;
  prometheus::Gauge& diverging_;
  prometheus::Counter& miscalculations_;
  prometheus::Gauge& slow_workers_;
  prometheus::Counter& frozen_workers_;
  prometheus::Counter& lost_shards_;
  prometheus::Gauge& shard_copies_;
  std::set<std::string> slow_names_;
  std::map<std::string_view, prometheus::Counter*> times_;
  std::map<v1::Cause, prometheus::Counter*> faults_;
  std::map<v1::WarningKind, prometheus::Counter*> warnings_;
  std::map<std::string, prometheus::Counter*> phases_;
  std::map<std::string, prometheus::Counter*> stragglers_;
  std::map<std::string, prometheus::Gauge*> bleu_;
  std::map<std::string, prometheus::Gauge*> named_;
  std::map<double, absl::Time> recent_scales_;  // When each was last used.
};

}  // namespace halfstep::coordinator
