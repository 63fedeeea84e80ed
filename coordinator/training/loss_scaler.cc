#include "coordinator/training/loss_scaler.h"

#include <algorithm>
#include <cmath>

namespace halfstep::coordinator {
namespace {

constexpr int kLongestStride = 64;

}  // namespace

void LossScaler::SetScale(double scale, store::v1::ScalerState& state) const {
  scale = policy_.signal == Policy::Signal::kNothing ? spec_.initial()
                                                     : std::clamp(scale, spec_.min(), spec_.max());
  state.set_scale(policy_.keeps_a_float ? static_cast<float>(scale) : scale);
}

store::v1::ScalerState LossScaler::Initial() const {
  store::v1::ScalerState state;
  SetScale(spec_.initial(), state);
  state.set_clean_attempts(-policy_.growth_delay);
  return state;
}

store::v1::ScalerState LossScaler::Adopt(store::v1::ScalerState state) const {
  SetScale(state.scale(), state);
  return state;
}

LossScaler::Move LossScaler::Next(const store::v1::ScalerState& state,
                                  const ScaleEvidence& evidence) const {
  Move move{state};
  if (follows_peak()) {
    FollowPeak(evidence, move.state);
  } else if (policy_.signal == Policy::Signal::kOverflows) {
    move.state.set_steady_attempts(state.steady_attempts() + 1);
    evidence.overflow ? CountOverflow(move) : CountClean(move.state);
  }
  move.helps |= move.state.scale() < state.scale();
  return move;
}

void LossScaler::CountClean(store::v1::ScalerState& state) const {
  if (spec_.consecutive_hysteresis()) state.set_overflows(0);
  state.set_clean_attempts(state.clean_attempts() + 1);
  if (state.clean_attempts() < spec_.window()) return;
  SetScale(state.scale() * spec_.growth_factor(), state);
  state.set_clean_attempts(0);
  state.set_steady_attempts(0);
  if (policy_.patience == Policy::Patience::kHysteresis) state.set_overflows(0);
}

void LossScaler::CountOverflow(Move& move) const {
  store::v1::ScalerState& state = move.state;
  const double before = state.scale();
  state.set_clean_attempts(-policy_.growth_delay);
  state.set_overflows(state.overflows() + 1);
  // Each key is 0 under a policy that does not have it.
  const bool hesitates = state.overflows() < spec_.hysteresis();
  const bool tolerates =
      static_cast<double>(state.overflows()) / static_cast<double>(state.steady_attempts()) <
      spec_.tolerance();
  move.helps = (hesitates || (tolerates && spec_.tolerance() < 1)) &&
               before > std::max(spec_.min(), spec_.threshold());
  if (!hesitates && !tolerates) {
    SetScale(std::max(before * spec_.backoff_factor(), spec_.threshold()), state);
    state.set_steady_attempts(0);
    if (policy_.patience != Policy::Patience::kHysteresis) state.set_overflows(0);
    move.gives_up = policy_.floor == Policy::Floor::kFailsOnLeaving && before <= spec_.min();
  }
  move.gives_up |= policy_.floor == Policy::Floor::kFailsOnReaching && state.scale() <= spec_.min();
}

void LossScaler::FollowPeak(const ScaleEvidence& evidence, store::v1::ScalerState& state) const {
  const bool explained = !evidence.overflow || !FitsIn(DType::kF16, evidence.peak);
  if (!explained || !std::isfinite(evidence.peak) || evidence.peak == 0) {
    // There is no telling how far it is, so each move in one direction is twice the last.
    const int direction = evidence.overflow ? -1 : 1;
    state.set_stride(direction * std::clamp(2 * direction * state.stride(), 1, kLongestStride));
    return SetScale(std::ldexp(state.scale(), state.stride()), state);
  }
  state.set_stride(0);
  if (!evidence.overflow) state.set_clean_attempts(state.clean_attempts() + 1);
  // One freak batch must not starve the rest of its window.
  const bool starved = evidence.peak < kMinUsefulPeak;
  if (starved || state.clean_attempts() >= spec_.window()) {
    state.set_earlier_peak(starved ? 0 : state.recent_peak());
    state.set_recent_peak(0);
    state.set_clean_attempts(0);
  }
  state.set_recent_peak(std::max(state.recent_peak(), evidence.peak / state.scale()));
  SetScale(ScaleBelowOverflow(std::max(state.recent_peak(), state.earlier_peak()), spec_.margin()),
           state);
}

const v1::LossScaleSpec& WireScaleSpec() {
  static const v1::LossScaleSpec spec = [] {
    v1::LossScaleSpec wire;
    wire.set_policy("adaptive");
    wire.set_initial(1024);
    wire.set_min(0x1p-64);
    wire.set_max(0x1p64);
    wire.set_window(100);
    wire.set_margin(2);
    return wire;
  }();
  return spec;
}

}  // namespace halfstep::coordinator
