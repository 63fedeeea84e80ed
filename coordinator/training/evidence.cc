#include "coordinator/training/evidence.h"

#include <algorithm>
#include <cmath>

#include "common/dtype.h"
#include "common/spec/protocol.h"
#include "common/text.h"

namespace halfstep::coordinator {
namespace {

constexpr size_t kMaxNameBytes = 300;
constexpr int kMaxSettings = 4;

// Each kind of fault can bring on those after it, on any rank.
int StageOf(v1::Cause cause) {
  switch (cause) {
    case v1::CAUSE_OUT_OF_MEMORY:
      return 0;
    case v1::CAUSE_NON_FINITE_WEIGHT:
      return 1;
    case v1::CAUSE_WEIGHT_TOO_LARGE:
      return 2;
    case v1::CAUSE_FORWARD_NAN:
    case v1::CAUSE_FORWARD_OVERFLOW:
      return 3;
    case v1::CAUSE_WIRE_OVERFLOW:
      return 5;
    case v1::CAUSE_REDUCE_MISMATCH:
      return 6;
    default:
      return 4;
  }
}

std::pair<int, int64_t> OrderOf(const worker::v1::Fault& fault) {
  return {StageOf(fault.cause()), -int64_t{fault.place()}};
}

// A fault that did not come again when the worker looked for it still shows in its results.
std::optional<worker::v1::Fault> OwnFault(const worker::v1::Trained& trained) {
  const bool bad_loss = !std::isfinite(trained.scores().loss_sum());
  if (trained.has_fault() && !(bad_loss && trained.fault().cause() == v1::CAUSE_GRADIENT_OVERFLOW))
    return trained.fault();
  if (bad_loss) return MakeFault(v1::CAUSE_FORWARD_NAN, "loss", NAN);
  if (!std::isfinite(trained.wire_peak()))
    return MakeFault(v1::CAUSE_GRADIENT_OVERFLOW, trained.bad_tensor(), NAN);
  return std::nullopt;
}

// When no rank's own passes had a fault.
std::optional<Diagnosis> DiagnoseSum(Reports reports, bool fp16_wire) {
  const auto bad = std::ranges::find_if(reports, [](const worker::v1::Report& report) {
    return !std::isfinite(report.trained().grad_norm());
  });
  if (bad == reports.end()) return std::nullopt;
  const std::string tensor = Label(bad->trained().bad_tensor());
  // Roundings may carry a sum a little past the bound.
  if (const Peak wire = WirePeak(reports); fp16_wire && wire.value > LargestOf(DType::kF16) / 2)
    return Diagnosis{MakeFault(v1::CAUSE_WIRE_OVERFLOW, tensor, NAN), wire.rank};
  return Diagnosis{MakeFault(v1::CAUSE_GRADIENT_OVERFLOW, tensor, NAN),
                   static_cast<int>(bad - reports.begin())};
}

template <typename ValueOf>
Peak Largest(Reports reports, ValueOf value_of) {
  Peak peak;
  for (int rank = 0; rank < std::ssize(reports) && !std::isnan(peak.value); ++rank) {
    if (const double value = value_of(reports[rank].trained()); !(value <= peak.value))
      peak = {value, rank};
  }
  return peak;
}

double ShareOf(int64_t part, int64_t whole) {
  return whole > 0 ? static_cast<double>(part) / static_cast<double>(whole) : 0;
}

}  // namespace

std::string Label(const std::string& text) { return Abridge(Printable(text), kMaxNameBytes); }

std::optional<Diagnosis> Diagnose(Reports reports, bool fp16_wire) {
  std::optional<Diagnosis> found;
  int working = 0;
  int faulty = 0;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    working += reports[rank].trained().scores().weight() > 0 ? 1 : 0;
    const std::optional<worker::v1::Fault> fault = OwnFault(reports[rank].trained());
    if (!fault) continue;
    ++faulty;
    if (!found || OrderOf(*fault) < OrderOf(found->fault)) {
      found = {*fault, rank};
    } else if (StageOf(fault->cause()) == StageOf(found->fault.cause()) &&
               found->fault.involved_size() < kMaxSamplesInvolved) {
      found->fault.mutable_involved()->MergeFrom(fault->involved());
    }
  }
  if (!found) return DiagnoseSum(reports, fp16_wire);
  found->alone = faulty == 1 && working > 1;
  found->fault.set_tensor(Label(found->fault.tensor()));
  found->fault.set_detail(Label(found->fault.detail()));
  found->fault.set_advice(Label(found->fault.advice()));
  auto& settings = *found->fault.mutable_settings();
  const int kept = found->fault.cause() == v1::CAUSE_OUT_OF_MEMORY ? kMaxSettings : 0;
  settings.erase(settings.begin() + std::min(settings.size(), kept), settings.end());
  for (std::string& setting : settings) setting = Label(setting);
  auto& involved = *found->fault.mutable_involved();
  involved.erase(involved.begin() + std::min(involved.size(), kMaxSamplesInvolved), involved.end());
  for (v1::SampleLocation& sample : involved) sample.set_file(Label(sample.file()));
  return found;
}

Peak StoredPeak(Reports reports) {
  int32_t first = 0;
  for (const worker::v1::Report& report : reports)
    first = std::max(first, report.trained().overflow_place());
  return Largest(reports, [first](const worker::v1::Trained& trained) {
    return trained.overflow_place() == first ? trained.stored_peak() : 0;
  });
}

Peak WirePeak(Reports reports) {
  Peak peak{.rank = Largest(reports, [](const worker::v1::Trained& trained) {
                      return trained.wire_peak();
                    }).rank};
  for (const worker::v1::Report& report : reports) peak.value += report.trained().wire_peak();
  return peak;
}

std::optional<v1::StatisticsEvent> GatherStatistics(Reports reports, v1::AttemptEvent& attempt) {
  google::protobuf::RepeatedPtrField<worker::v1::SegmentStats> all;
  for (const worker::v1::Report& report : reports) {
    const auto& own = report.trained().segments();
    for (int i = 0; i < std::min(all.size(), own.size()); ++i) {
      all[i].set_nonzero(all[i].nonzero() + own[i].nonzero());
      all[i].set_flushed(all[i].flushed() + own[i].flushed());
      all[i].set_activation_headroom(
          std::min(all[i].activation_headroom(), own[i].activation_headroom()));
      all[i].set_gradient_headroom(
          std::min(all[i].gradient_headroom(), own[i].gradient_headroom()));
    }
    if (all.empty()) all = own;
  }
  if (all.empty()) return std::nullopt;
  v1::StatisticsEvent statistics;
  statistics.set_step(attempt.step());
  int64_t nonzero = 0;
  int64_t flushed = 0;
  for (const worker::v1::SegmentStats& readings : all) {
    v1::SegmentStatistics& segment = *statistics.add_segments();
    segment.set_name(Label(readings.name()));
    segment.set_underflow(ShareOf(readings.flushed(), readings.nonzero()));
    segment.set_activation_headroom(readings.activation_headroom());
    segment.set_gradient_headroom(readings.gradient_headroom());
    nonzero += readings.nonzero();
    flushed += readings.flushed();
  }
  attempt.set_underflow(ShareOf(flushed, nonzero));
  return statistics;
}

}  // namespace halfstep::coordinator
