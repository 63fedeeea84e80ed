// What the ranks' reports on a task add up to. `Reports` has one from each rank, in order.
#pragma once

#include <optional>
#include <span>

#include "halfstep/worker/v1/messages.pb.h"

namespace halfstep::coordinator {

using Reports = std::span<const worker::v1::Report>;

// Of an attempt or a validation.
worker::v1::Scores SumScores(Reports reports);

template <typename Event>
void SetMeans(const worker::v1::Scores& total, Event& event) {
  const auto tokens = static_cast<double>(total.tokens());
  event.set_tokens(total.tokens());
  event.set_loss(total.loss_sum() / tokens);
  event.set_accuracy(static_cast<double>(total.correct()) / tokens);
}

struct Diagnosis {
  worker::v1::Fault fault;  // With the samples of all the ranks that had it.
  int rank = 0;             // The first of those.
  bool alone = false;       // Other ranks had samples, and none of them had it.
};

// A fault on any rank is a fault for all. The earliest kind comes first, since it spoils the later:
// memory, weights, then the forward pass, the backward pass and the sum.
std::optional<Diagnosis> Diagnose(Reports reports, bool fp16_wire);

struct Peak {
  double value = 0;  // NaN if any rank's is.
  int rank = 0;      // Which had the largest.
};

// The largest gradient that any rank stored in FP16. After an overflow it is of the first tensor
// that overflowed on any, as it would be if one rank had all the samples.
Peak StoredPeak(Reports reports);
// The sum of the largest values that the ranks put on the wire, which no partial sum can pass.
Peak WirePeak(Reports reports);

// For an attempt that was sampled. Sets its underflow too.
std::optional<v1::StatisticsEvent> GatherStatistics(Reports reports, v1::AttemptEvent& attempt);

}  // namespace halfstep::coordinator
