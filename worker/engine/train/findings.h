#pragma once

#include <optional>
#include <span>

#include "common/spec/protocol.h"
#include "worker/engine/nn/model.h"

namespace halfstep {

// Interprets the TensorStats of one attempt. The constructor's arguments must outlive the object.
class Findings {
 public:
  // `stats` is the downloaded table of `monitors`. `segments_before` and `segments_after` count the
  // segments in other stages, so that faults' places compare across stages.
  Findings(const TensorMonitors& monitors, std::span<const kernels::TensorStats> stats,
           int64_t segments_before, int64_t segments_after)
      : sites_(monitors.sites()),
        stats_(stats),
        before_(TensorMonitors::kSitesPerSegment * segments_before),
        after_(TensorMonitors::kSitesPerSegment * segments_after) {}

  // Returns the first activation, or else the first activation gradient, that its type could not
  // hold. All before it were good, so it is the cause and not a consequence. Failing those, blames
  // `bad_parameter` if an FP16 weight gradient overflowed.
  std::optional<worker::v1::Fault> FirstFault(std::string_view bad_parameter) const;
  // Returns the largest activation gradient that was stored in FP16, and its module's name.
  std::pair<double, std::string_view> StoredPeak() const;
  // Returns the largest weight gradient that was stored in FP16.
  double weight_gradient_peak() const { return stats_[TensorMonitors::kWeightGradients].peak; }
  // Returns the largest value that was converted for the sum over ranks.
  double wire_peak() const { return stats_[TensorMonitors::kWire].peak; }

  // Adds to `result` the headroom and the underflow counts of each segment of `model`.
  void DescribeSegments(const Model& model, worker::v1::Trained& result) const;

 private:
  const kernels::TensorStats& Value(int64_t site) const {
    return stats_[TensorMonitors::ValueAt(site)];
  }
  const kernels::TensorStats& Gradient(int64_t site) const {
    return stats_[TensorMonitors::GradientAt(site)];
  }

  const std::vector<TensorMonitors::Site>& sites_;
  std::span<const kernels::TensorStats> stats_;
  const int64_t before_;
  const int64_t after_;
};

}  // namespace halfstep
