#include "coordinator/training/learning_rate.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "common/spec/spec.h"

namespace halfstep::coordinator {

double LearningRate(const v1::JobSpec& spec, int64_t step, int64_t total_steps) {
  const v1::ScheduleSpec& schedule = spec.schedule();
  const double peak = spec.optimizer().lr();
  const double floor = schedule.min_lr();
  const auto now = static_cast<double>(step);
  const auto warmup = static_cast<double>(WarmupSteps(spec, total_steps));
  if (now <= warmup) return peak * now / warmup;
  if (schedule.kind() == "constant") return peak;
  if (schedule.kind() == "inverse_sqrt") {
    return std::max(floor, peak * std::sqrt(std::max(warmup, 1.0) / now));
  }
  const auto total = static_cast<double>(total_steps);
  const double decay = schedule.has_decay_steps() ? static_cast<double>(schedule.decay_steps())
                                                  : std::ceil(total / 10);
  const double start = schedule.kind() == "wsd" ? std::max(warmup, total - decay) : warmup;
  // The share of the decay that lies before this step, so that the last step still has a rate.
  const double done = std::max(0.0, (now - 1 - start) / (total - start));
  if (schedule.kind() == "linear" || schedule.kind() == "wsd") return std::lerp(peak, floor, done);
  HS_CHECK(schedule.kind() == "cosine");
  return std::lerp(floor, peak, (1 + std::cos(std::numbers::pi * done)) / 2);
}

}  // namespace halfstep::coordinator
