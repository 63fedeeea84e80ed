#pragma once

#include <optional>
#include <span>

#include "common/spec/protocol.h"
#include "worker/engine/nn/model.h"

namespace halfstep {

// What the gauges' readings mean. It views its arguments.
class Findings {
 public:
  // The counts are of the segments in other stages, so that places compare across those.
  Findings(const Gauges& gauges, std::span<const kernels::Reading> readings,
           int64_t segments_before, int64_t segments_after)
      : sites_(gauges.sites()),
        readings_(readings),
        before_(Gauges::kSitesPerSegment * segments_before),
        after_(Gauges::kSitesPerSegment * segments_after) {}

  // The first activation, or failing that the first activation gradient, that its type could not
  // hold. All before it were good, so it is the cause and not a consequence.
  // Failing those, `bad_parameter` if a weight's gradient overflowed, as in the lean recipe it may.
  std::optional<worker::v1::Fault> FirstFault(std::string_view bad_parameter) const;
  // The largest activation gradient that was stored in FP16, and where.
  std::pair<double, std::string_view> StoredPeak() const;
  double weight_gradient_peak() const { return readings_[Gauges::kWeightGradients].peak; }
  double wire_peak() const { return readings_[Gauges::kWire].peak; }

  void DescribeSegments(const Model& model, worker::v1::Trained& result) const;

 private:
  const kernels::Reading& Value(int64_t site) const { return readings_[Gauges::ValueAt(site)]; }
  const kernels::Reading& Gradient(int64_t site) const {
    return readings_[Gauges::GradientAt(site)];
  }

  const std::vector<Gauges::Site>& sites_;
  std::span<const kernels::Reading> readings_;
  const int64_t before_;
  const int64_t after_;
};

}  // namespace halfstep
