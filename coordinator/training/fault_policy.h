// What a job does about faults that no loss scale can cure. The cheapest remedy comes first: repeat
// the batch on other ranks, run it in FP32, pass over it, and roll back.
#pragma once

#include <set>

#include "coordinator/training/evidence.h"
#include "coordinator/training/timetable.h"
#include "halfstep/store/v1/job_record.pb.h"

namespace halfstep::coordinator {

// A fault episode ends after this many steps that need no more than a repeat.
inline constexpr int64_t kCalmSteps = 20;
// A fault episode with this many batches passed over calls for a rollback.
inline constexpr int kMaxLostBatches = 3;
// A fault episode with this many batches run in FP32 calls for a rollback.
inline constexpr int kMaxFp32Batches = 50;
// A job that needs more rollbacks than this fails.
inline constexpr int kMaxRollbacks = 3;
// A rollback alone cures only a corrupted state, since training repeats itself bit for bit. So the
// later ones also pass over this many batches before the episode, which made the bad weights.
inline constexpr int64_t kBatchesBeforeEpisode = 8;

// What follows a fault. With neither set, the batch is tried again under the state's remedy.
struct Escalation {
  bool passes_over = false;  // The batch at the cursor is dropped for good.
  bool rolls_back = false;   // The job goes back to a checkpoint.
};

// Whether the fault in `diagnosis` stayed with one rank when its samples moved to other ranks.
bool BlamesWorker(const store::v1::TrainingState& state, const Diagnosis& diagnosis);

// Takes the next remedy for a fault in the batch at the cursor, and notes it in `state`. FP32 is
// one of the remedies only if the recipe `can_fall_back` to it.
Escalation ChooseRemedy(const Diagnosis& diagnosis, bool can_fall_back,
                        store::v1::TrainingState& state);

// Readies `state` for the batch at its cursor: ends the last batch's remedy, ends a fault episode
// that has calmed down, and moves the cursor past the samples that `setbacks` pass over.
void BeginBatch(const store::v1::Setbacks& setbacks, store::v1::TrainingState& state);

// Chooses where a rollback goes, among `checkpoints` and the start, and which samples it passes
// over.
v1::RollbackEvent PlanRollback(const TrainingView& training, const store::v1::Setbacks& setbacks,
                               const std::set<int64_t>& checkpoints);

}  // namespace halfstep::coordinator
