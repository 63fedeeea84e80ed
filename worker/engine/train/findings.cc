#include "worker/engine/train/findings.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace halfstep {
namespace {

double Headroom(DType dtype, double peak) { return std::log2(LargestOf(dtype) / peak); }

}  // namespace

std::optional<worker::v1::Fault> Findings::FirstFault(std::string_view bad_parameter) const {
  for (int64_t site = 0; site < std::ssize(sites_); ++site) {
    const float peak = Value(site).peak;
    if (FitsIn(sites_[site].value_type, peak)) continue;
    return MakeFault(std::isnan(peak) ? v1::CAUSE_FORWARD_NAN : v1::CAUSE_FORWARD_OVERFLOW,
                     sites_[site].name, peak, after_ + std::ssize(sites_) - site);
  }
  for (int64_t site = std::ssize(sites_); site-- > 0;) {
    const float peak = Gradient(site).peak;
    if (!FitsIn(sites_[site].gradient_type, peak))
      return MakeFault(v1::CAUSE_GRADIENT_OVERFLOW, sites_[site].name, peak, before_ + site + 1);
  }
  if (FitsIn(DType::kF16, weight_gradient_peak())) return std::nullopt;
  return MakeFault(v1::CAUSE_GRADIENT_OVERFLOW, bad_parameter, weight_gradient_peak());
}

std::pair<double, std::string_view> Findings::StoredPeak() const {
  std::pair<double, std::string_view> largest;
  for (int64_t site = 0; site < std::ssize(sites_); ++site) {
    if (sites_[site].gradient_type == DType::kF16 && Gradient(site).peak >= largest.first)
      largest = {Gradient(site).peak, sites_[site].name};
  }
  return largest;
}

void Findings::DescribeSegments(const Model& model, worker::v1::Trained& result) const {
  for (const Segment& segment : model.segments()) {
    worker::v1::SegmentStats& out = *result.add_segments();
    out.set_name(segment.name);
    out.set_activation_headroom(std::numeric_limits<double>::infinity());
    out.set_gradient_headroom(std::numeric_limits<double>::infinity());
  }
  for (int64_t site = 0; site < std::ssize(sites_); ++site) {
    const TensorMonitors::Site& where = sites_[site];
    worker::v1::SegmentStats& out = *result.mutable_segments(static_cast<int>(where.segment));
    out.set_nonzero(out.nonzero() + Gradient(site).nonzero);
    out.set_flushed(out.flushed() + Gradient(site).flushed);
    out.set_activation_headroom(
        std::min(out.activation_headroom(), Headroom(where.value_type, Value(site).peak)));
    out.set_gradient_headroom(
        std::min(out.gradient_headroom(), Headroom(where.gradient_type, Gradient(site).peak)));
  }
}

}  // namespace halfstep
