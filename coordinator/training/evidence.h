// What the ranks' reports on a task add up to.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "halfstep/worker/v1/messages.pb.h"

namespace halfstep::coordinator {

// One report from each rank, in the order of the ranks.
using Reports = std::span<const worker::v1::Report>;

// A name that a worker has reported, made safe to print and cut to length.
std::string Label(const std::string& text);

// The fault that an attempt is judged by.
struct Diagnosis {
  worker::v1::Fault fault;  // With the samples of all the ranks that had it.
  int rank = 0;             // The first of those.
  bool alone = false;       // Other ranks had samples, and none of them had it.
};

// A fault on any rank is a fault for all. The earliest kind comes first, since it spoils the later:
// memory, weights, then the forward pass, the backward pass and the sum.
std::optional<Diagnosis> Diagnose(Reports reports, bool fp16_wire);

// The largest magnitude that any rank saw.
struct Peak {
  double value = 0;  // NaN if any rank's is.
  int rank = 0;      // Which had the largest.
};

// The largest gradient that any rank stored in FP16. After an overflow it is of the first tensor
// that overflowed on any, as it would be if one rank had all the samples.
Peak StoredPeak(Reports reports);
// The sum of the largest values that the ranks put on the wire, which no partial sum can pass.
Peak WirePeak(Reports reports);

// The statistics by segment, if the attempt was sampled. Sets the `attempt`'s underflow too.
std::optional<v1::StatisticsEvent> GatherStatistics(Reports reports, v1::AttemptEvent& attempt);

}  // namespace halfstep::coordinator
