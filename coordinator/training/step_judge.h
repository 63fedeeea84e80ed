// The verdict on an attempt, from every rank's report.
#pragma once

#include <optional>
#include <string>

#include "coordinator/training/evidence.h"
#include "coordinator/training/spikes.h"
#include "coordinator/training/timetable.h"
#include "halfstep/store/v1/job_record.pb.h"

namespace halfstep::coordinator {

// Under a policy that only counts overflows, a job fails after this many attempts that neither
// apply a step nor bring its scale down.
inline constexpr int64_t kMaxStalledAttempts = 50;

// All that follows from one attempt.
struct Judgement {
  store::v1::TrainingState state;  // The training state after the verdict.
  v1::AttemptEvent attempt;        // The line for the history, but for times and workers' names.
  worker::v1::Decision decision;   // What the workers are told.
  std::optional<v1::StatisticsEvent> statistics;  // Set if the attempt was sampled and applied.
  std::optional<v1::Samples> passed_over;  // A batch that is to be skipped after a rollback too.

  SpikeFinding spikes;

  bool scale_helps = false;           // The policy is lowering a scale for the attempt's fault.
  bool blames_worker = false;         // The attempt's rank had the fault again, on other samples.
  std::optional<int32_t> micro_size;  // A smaller batch.micro_size, for a lack of memory.
  bool recomputes = false;            // model.recompute is to be on, for a lack of memory.
  std::string gives_up;               // Why, if the verdict is to fail.
  bool doubts_weights = false;        // The job fails for its weights, and not for its settings.
  // After a lack of memory: what the engine says would save some, as arguments for `--set`.
  std::vector<std::string> memory_settings;
};

// Judges the attempt that PlanAttempt gives for `training`. The verdict depends on the ranks'
// reports and never on which workers they are. With `is_redealt`, an audit has moved the shares.
Judgement JudgeAttempt(const TrainingView& training, const store::v1::Setbacks& setbacks,
                       Reports reports, bool is_redealt = false);

// Makes `judgement`, of an attempt with no fault, one that repeats the attempt or else `gives_up`,
// since its work was miscalculated. That was by `rank`, if it is known.
void RejectAsMiscalculated(const TrainingView& training, std::optional<int> rank, bool gives_up,
                           Judgement& judgement);

}  // namespace halfstep::coordinator
