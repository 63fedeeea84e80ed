// Works through faults that no scale can cure, cheapest remedy first: repeat the batch on other
// ranks, run it in FP32, pass over it, and roll back.
#pragma once

#include <set>

#include "common/arithmetic.h"
#include "coordinator/training/evidence.h"
#include "halfstep/store/v1/job_record.pb.h"

namespace halfstep::coordinator {

// A spell of trouble ends after this many steps that need no more than a repeat.
inline constexpr int64_t kCalmSteps = 20;
// Either of these in one spell calls for a rollback.
inline constexpr int kMaxLostBatches = 3;
inline constexpr int kMaxFp32Batches = 50;
inline constexpr int kMaxRollbacks = 3;
// A rollback alone cures only a corrupted state, since training repeats itself bit for bit. So the
// later ones also pass over this many batches before the trouble, which made the bad weights.
inline constexpr int64_t kBatchesBeforeTrouble = 8;

class FaultPolicy {
 public:
  enum class Rung : uint8_t { kTryAgain, kPassOver, kRollBack };

  // It works on these, which must outlive it.
  FaultPolicy(store::v1::TrainingState& state, store::v1::Setbacks& setbacks)
      : state_(state), setbacks_(setbacks) {}

  store::v1::Remedy remedy() const { return state_.trouble().remedy(); }
  // Whether this fault stayed with one rank when the samples moved to others.
  bool BlamesWorker(const Diagnosis& diagnosis) const;

  // Says what to do about a fault in the `batch_size` samples at the cursor. A batch that is passed
  // over is recorded, also when a rollback follows.
  Rung Climb(const Diagnosis& diagnosis, int64_t batch_size, bool can_fall_back);
  // The cursor has moved on.
  void OnBatchDone();

  bool may_roll_back() const { return setbacks_.rollbacks() < kMaxRollbacks; }
  // Records a rollback to one of `checkpoints`, or to the start.
  v1::RollbackEvent RollBack(const std::set<int64_t>& checkpoints, const v1::JobSpec& spec);

 private:
  void NoteTrouble();
  const v1::Samples& PassOver(int64_t first, int64_t count);
  // The run that was passed over and has this position, or null.
  const v1::Samples* RunAt(int64_t position) const;
  // The last unbroken run of samples that were not passed over, cut to `most`.
  Range AppliedBeforeTrouble(int64_t most) const;

  store::v1::TrainingState& state_;
  store::v1::Setbacks& setbacks_;
};

}  // namespace halfstep::coordinator
