// The loss and the named metrics of a task, over all ranks. What a metric means is the engine's
// business: the coordinator only adds it up and files it under its name.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "coordinator/training/evidence.h"

namespace halfstep::coordinator {

// The ranks' scores, added up.
struct Totals {
  double loss = 0;               // The mean: the sum of the ranks' losses, divided by `weight`.
  double weight = 0;             // The sum of the ranks' weights.
  int64_t processed_tokens = 0;  // As in Scores.
  bool has_own_loss = false;     // As in Scores.
  std::map<std::string, double> metrics;  // Each named sum. One that is weighted is a mean here.

  // The value of the metric `name`, which may be "loss". None if no rank reported it.
  std::optional<double> Find(const std::string& name) const;
};

// Adds up the reports on an attempt or on a validation.
Totals TotalScores(Reports reports);

// Writes `totals` under the keys that an attempt of the job `spec` has in the history.
void ShowScores(const v1::JobSpec& spec, const Totals& totals, v1::AttemptEvent& event);
// Writes `totals` under the keys that a validation of the job `spec` has in the history.
void ShowScores(const v1::JobSpec& spec, const Totals& totals, v1::ValidationEvent& event);

}  // namespace halfstep::coordinator
