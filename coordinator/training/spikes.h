// Finds jumps in the loss and the gradient norm, and follows the loss until it has recovered. All
// that it remembers is in the training state, so it decides alike after any crash or rollback.
#pragma once

#include <optional>
#include <set>

#include "coordinator/training/timetable.h"
#include "halfstep/store/v1/job_record.pb.h"

namespace halfstep::coordinator {

// A job fails after this many rollbacks for spikes that get it no further.
inline constexpr int kMaxSpikeRollbacks = 3;

// What the detector makes of one attempt.
struct SpikeFinding {
  std::optional<v1::SpikeEvent> spike;           // Without its layers, and its samples' locations.
  std::optional<v1::SpikeOutcomeEvent> outcome;  // Without its checkpoint.
  bool skips = false;                            // The batch is to be dropped.
  bool gives_up = false;                         // The run diverges, and rollbacks have not helped.
};

// Takes the `attempt` at the cursor of `state`, which has no other fault, and notes it there.
SpikeFinding WatchForSpikes(const v1::JobSpec& spec, const store::v1::Setbacks& setbacks,
                            const v1::AttemptEvent& attempt, store::v1::TrainingState& state);

// The newest of `checkpoints` from before the open episode, or 0 if there is none or no episode.
int64_t CheckpointBeforeSpike(const store::v1::TrainingState& state,
                              const std::set<int64_t>& checkpoints);

// The rollback that the open episode owes. It passes over the batches from the first spike to the
// last, so the job takes the same course from whichever checkpoint it goes back to.
v1::RollbackEvent PlanSpikeRollback(const store::v1::TrainingState& state,
                                    const std::set<int64_t>& checkpoints);

// How many rollbacks for spikes have come just before an episode that began at `first_step`.
int SpikeRollbacksBefore(const v1::JobSpec& spec, const store::v1::Setbacks& setbacks,
                         int64_t first_step);

}  // namespace halfstep::coordinator
