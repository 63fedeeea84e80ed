#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/process/metrics.h"

namespace halfstep::coordinator {

inline constexpr size_t kMaxSegmentLabels = 64;

// A job's series by segment. In a model with more segments than labels, neighbours share the first
// one's label, which shows the worst of them.
class SegmentMetrics {
 public:
  explicit SegmentMetrics(SeriesSet& series) : series_(series) {}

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
