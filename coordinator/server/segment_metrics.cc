#include "coordinator/server/segment_metrics.h"

#include <algorithm>

#include "common/arithmetic.h"

namespace halfstep::coordinator {

SegmentMetrics::Gauges SegmentMetrics::Add(const std::string& segment) {
  Gauges gauges = {{&series_.AddGauge("halfstep_segment_underflow_ratio",
                                      "The share of a segment's activation gradients that were "
                                      "flushed, at the last sampled step.",
                                      {{"segment", segment}}),
                    &v1::SegmentStatistics::underflow}};
  for (const auto& [tensor, value] :
       {std::pair("activation", &v1::SegmentStatistics::activation_headroom),
        {"gradient", &v1::SegmentStatistics::gradient_headroom}}) {
    gauges.emplace_back(&series_.AddGauge("halfstep_segment_headroom_log2",
                                          "Powers of two between a segment's largest value and "
                                          "overflow, at the last sampled step.",
                                          {{"segment", segment}, {"tensor", tensor}}),
                        value);
  }
  return gauges;
}

void SegmentMetrics::Observe(const v1::StatisticsEvent& statistics) {
  const auto& segments = statistics.segments();
  const auto width = static_cast<int>(CeilDiv(segments.size(), kMaxSegmentLabels));
  for (int first = 0; first < segments.size(); first += width) {
    v1::SegmentStatistics worst = segments[first];
    for (int i = first + 1; i < std::min(first + width, segments.size()); ++i) {
      worst.set_underflow(std::max(worst.underflow(), segments[i].underflow()));
      worst.set_activation_headroom(
          std::min(worst.activation_headroom(), segments[i].activation_headroom()));
      worst.set_gradient_headroom(
          std::min(worst.gradient_headroom(), segments[i].gradient_headroom()));
    }
    if (!by_label_.contains(worst.name())) {
      if (by_label_.size() == kMaxSegmentLabels) continue;
      by_label_.emplace(worst.name(), Add(worst.name()));
    }
    for (const auto& [gauge, value] : by_label_.at(worst.name())) gauge->Set((worst.*value)());
  }
}

}  // namespace halfstep::coordinator
