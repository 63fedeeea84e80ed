#include "coordinator/training/spikes.h"

#include <algorithm>
#include <cmath>

namespace halfstep::coordinator {
namespace {

using store::v1::SpikeEpisode;
using store::v1::SpikeState;
using store::v1::Trend;

// The steps that the detector only learns from.
constexpr int64_t kFirstSteps = 20;
// How many steps a trend's level and its variance remember.
constexpr int64_t kLevelSteps = 10;
constexpr int64_t kVarianceSteps = 50;
// A spike is this many deviations above the level, and also at least the next two.
constexpr double kDeviations = 6;
constexpr double kLeastNormFactor = 4;
constexpr double kLeastLossShare = 0.15;
// An episode ends after this many calm steps in a row.
constexpr int64_t kRecoverySteps = 10;
// When more batches than this spike in one episode the weights are to blame, and skipping is no
// cure.
constexpr int64_t kMaxSkips = 8;

// How far above its level the loss may be. A loss near zero is measured by what it once was.
double LossAllowance(const SpikeState& spikes) {
  const double size = std::max(std::abs(spikes.loss().level()), spikes.largest_loss() / 2);
  return std::max(kDeviations * std::sqrt(spikes.loss().variance()), kLeastLossShare * size);
}

double NormAllowance(const SpikeState& spikes) {
  return std::max(kDeviations * std::sqrt(spikes.log_norm().variance()),
                  std::log(kLeastNormFactor));
}

// Adds the value that comes after `seen` others. Differences between neighbours measure the noise
// without counting the fall of a loss that is being learnt.
void Follow(double value, int64_t seen, Trend& trend) {
  if (seen > 0) {
    const double variance = std::pow(value - trend.last(), 2) / 2;
    trend.set_variance(std::lerp(trend.variance(), variance,
                                 1 / static_cast<double>(std::min(seen, kVarianceSteps))));
  }
  trend.set_level(
      std::lerp(trend.level(), value, 1 / static_cast<double>(std::min(seen + 1, kLevelSteps))));
  trend.set_last(value);
}

// Returns whether the values are a spike. A spike counts as half its allowance, so that it does not
// hide the next one, while a lasting change still becomes the new level.
bool Observe(double loss, double norm, SpikeState& spikes) {
  // A gradient of zero, as from a batch with no targets, says nothing of the next.
  if (!(norm > 0) || !(std::abs(loss) < 1e100)) return false;
  bool is_spike = false;
  const auto bounded = [&](double value, const Trend& trend, double allowance) {
    if (spikes.steps() < kFirstSteps || value <= trend.level() + allowance) return value;
    is_spike = true;
    return trend.level() + allowance / 2;
  };
  loss = bounded(loss, spikes.loss(), LossAllowance(spikes));
  const double log_norm = bounded(std::log(norm), spikes.log_norm(), NormAllowance(spikes));
  Follow(loss, spikes.steps(), *spikes.mutable_loss());
  Follow(log_norm, spikes.steps(), *spikes.mutable_log_norm());
  spikes.set_largest_loss(std::max(spikes.largest_loss(), std::abs(spikes.loss().level())));
  spikes.set_steps(spikes.steps() + 1);
  return is_spike;
}

// Counts a step that is applied during the episode. Returns the outcome, if this step decides it.
std::optional<v1::SpikeOutcomeEvent> FollowEpisode(int64_t patience,
                                                   const v1::AttemptEvent& attempt, bool is_spike,
                                                   SpikeEpisode& episode) {
  const bool is_high = attempt.loss() > episode.ceiling();
  episode.set_high_steps(episode.high_steps() + (is_high ? 1 : 0));
  episode.set_calm_steps(is_high || is_spike ? 0 : episode.calm_steps() + 1);
  const bool recovered = episode.calm_steps() >= kRecoverySteps;
  if (!recovered && (episode.high_steps() < patience || episode.diverges())) return std::nullopt;
  episode.set_diverges(!recovered);
  v1::SpikeOutcomeEvent outcome;
  outcome.set_step(attempt.step());
  outcome.set_first_step(episode.first_step());
  outcome.set_recovered(recovered);
  outcome.set_loss(attempt.loss());
  outcome.set_usual_loss(episode.usual_loss());
  return outcome;
}

}  // namespace

SpikeFinding WatchForSpikes(const v1::JobSpec& spec, const store::v1::Setbacks& setbacks,
                            const v1::AttemptEvent& attempt, store::v1::TrainingState& state) {
  const std::string& action = spec.spikes().action();
  SpikeFinding finding;
  if (action == "ignore") {
    state.clear_spikes();
    return finding;
  }
  SpikeState& spikes = *state.mutable_spikes();
  const double usual_loss = spikes.loss().level();
  const double usual_norm = std::exp(spikes.log_norm().level());
  const double ceiling = usual_loss + LossAllowance(spikes) / 2;
  if (Observe(attempt.loss(), attempt.grad_norm(), spikes)) {
    SpikeEpisode& episode = *spikes.mutable_episode();
    if (episode.first_step() == 0) {
      episode.set_first_step(attempt.step());
      episode.set_first_cursor(state.cursor());
      episode.set_usual_loss(usual_loss);
      episode.set_ceiling(ceiling);
    }
    episode.set_end_cursor(state.cursor() + spec.batch().size());
    finding.skips = action == "skip" && episode.skips() < kMaxSkips;
    episode.set_skips(episode.skips() + (finding.skips ? 1 : 0));
    v1::SpikeEvent& spike = finding.spike.emplace();
    spike.set_step(attempt.step());
    spike.set_loss(attempt.loss());
    spike.set_grad_norm(attempt.grad_norm());
    spike.set_usual_loss(usual_loss);
    spike.set_usual_grad_norm(usual_norm);
    spike.set_action(action == "skip" && !finding.skips ? "report" : action);
    spike.mutable_batch()->set_first(state.cursor());
    spike.mutable_batch()->set_count(spec.batch().size());
  }
  if (!spikes.has_episode() || finding.skips) return finding;
  SpikeEpisode& episode = *spikes.mutable_episode();
  finding.outcome =
      FollowEpisode(spec.spikes().patience(), attempt, finding.spike.has_value(), episode);
  if (finding.outcome && finding.outcome->recovered()) {
    spikes.clear_episode();
  } else if (episode.diverges() && action == "rollback") {
    finding.gives_up =
        SpikeRollbacksBefore(spec, setbacks, episode.first_step()) >= kMaxSpikeRollbacks;
    episode.set_owes_rollback(!finding.gives_up);
  }
  return finding;
}

int64_t CheckpointBeforeSpike(const store::v1::TrainingState& state,
                              const std::set<int64_t>& checkpoints) {
  return CheckpointBefore(state.spikes().episode().first_step(), checkpoints);
}

v1::RollbackEvent PlanSpikeRollback(const store::v1::TrainingState& state,
                                    const std::set<int64_t>& checkpoints) {
  const SpikeEpisode& episode = state.spikes().episode();
  v1::RollbackEvent rollback;
  rollback.set_from_step(state.step());
  rollback.set_step(CheckpointBeforeSpike(state, checkpoints));
  rollback.set_reason(
      fmt::format("the loss did not recover from the spike at step {}", episode.first_step()));
  rollback.mutable_passed_over()->set_first(episode.first_cursor());
  rollback.mutable_passed_over()->set_count(episode.end_cursor() - episode.first_cursor());
  return rollback;
}

int SpikeRollbacksBefore(const v1::JobSpec& spec, const store::v1::Setbacks& setbacks,
                         int64_t first_step) {
  const bool got_further = first_step > setbacks.spike_rollback_from() + spec.spikes().patience();
  return got_further ? 0 : setbacks.spike_rollbacks();
}

}  // namespace halfstep::coordinator
