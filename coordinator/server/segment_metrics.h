#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/process/metrics.h"

namespace halfstep::coordinator {

// The most values that a job's segment label takes.
inline constexpr size_t kMaxSegmentLabels = 64;

// A job's series by segment. In a model with more segments than labels, neighbours share the first
// one's label, which shows the worst of them.
class SegmentMetrics {
 public:
  // `series` gets the gauges, and must outlive this object.
  explicit SegmentMetrics(SeriesSet& series) : series_(series) {}

  // Sets each segment's underflow and headroom from `statistics`.
  void Observe(const v1::StatisticsEvent& statistics);

 private:
  // Each with what it shows.
  using Gauges =
      std::vector<std::pair<prometheus::Gauge*, double (v1::SegmentStatistics::*)() const>>;

  Gauges Add(const std::string& segment);

  SeriesSet& series_;
  std::map<std::string, Gauges> by_label_;
};

}  // namespace halfstep::coordinator
