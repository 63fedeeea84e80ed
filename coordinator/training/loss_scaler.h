#pragma once

#include "common/spec/policies.h"
#include "halfstep/store/v1/checkpoint.pb.h"

namespace halfstep::coordinator {

// Under a scaled peak of 1, gradients have less than half of FP16's range.
inline constexpr double kMinUsefulPeak = 1;

// What an attempt showed about its scale.
struct ScaleEvidence {
  bool overflow = false;
  double peak = 0;  // The largest scaled value. Only a policy that follows the peak reads it.
};

// A loss-scale policy. It holds only settings: all that changes is in the ScalerState, which
// checkpoints carry, so a resumed job cannot lose a counter.
class LossScaler {
 public:
  struct Move {
    store::v1::ScalerState state;  // Its scale is positive and finite as a float.
    // After an overflow: the scale has fallen, or soon will if overflows go on.
    bool helps = false;
    bool gives_up = false;  // Where the policy's original raises an error.
  };

  // `spec` is resolved, and must outlive this.
  explicit LossScaler(const v1::LossScaleSpec& spec) : spec_(spec), policy_(*PolicyOf(spec)) {}

  bool follows_peak() const { return policy_.signal == Policy::Signal::kPeak; }

  store::v1::ScalerState Initial() const;
  // A state that was reached under other limits, brought within these.
  store::v1::ScalerState Adopt(store::v1::ScalerState state) const;
  Move Next(const store::v1::ScalerState& state, const ScaleEvidence& evidence) const;

 private:
  void SetScale(double scale, store::v1::ScalerState& state) const;
  void CountClean(store::v1::ScalerState& state) const;
  void CountOverflow(Move& move) const;
  void FollowPeak(const ScaleEvidence& evidence, store::v1::ScalerState& state) const;

  const v1::LossScaleSpec& spec_;
  const Policy& policy_;
};

// The settings of the scale for FP16 sums over the workers.
const v1::LossScaleSpec& WireScaleSpec();

}  // namespace halfstep::coordinator
