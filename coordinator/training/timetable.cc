#include "coordinator/training/timetable.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/spec/spec.h"

namespace halfstep::coordinator {
namespace {

// Whether a section's interval, or the job, has ended in the steps after `since` up to `step`.
template <typename Section>
bool IntervalEnded(const TrainingView& training, const Section& section, int64_t since,
                   int64_t step) {
  const auto ticks = [&](int64_t steps) {
    const double in_epochs =
        static_cast<double>(steps) * section.per_epoch() / training.length.steps_per_epoch;
    return std::pair(section.every_steps() > 0 ? steps / section.every_steps() : 0,
                     std::floor(in_epochs * (1 + 1e-14)));
  };
  return step > since &&
         ((IsComplete(training) && step == training.state.step()) || ticks(step) != ticks(since));
}

const store::v1::Requests& RequestsOf(const TrainingView& training) {
  return HasRequests(training.state) ? training.state.requests()
                                     : store::v1::Requests::default_instance();
}

template <typename Section>
bool OwedNow(const TrainingView& training, const Section& section, int64_t last_done) {
  const int64_t step = training.state.step();
  return IntervalEnded(training, section, std::max(last_done, step - 1), step);
}

}  // namespace

StatusOr<RunLength> MeasureRun(const v1::JobSpec& spec, int64_t samples, int64_t step) {
  RunLength length{spec.steps(),
                   static_cast<double>(std::max<int64_t>(1, samples)) / spec.batch().size()};
  if (!spec.has_epochs()) return length;
  // The allowance keeps 1.1 epochs of 10 batches from rounding up to 12.
  const double steps = spec.epochs() * length.steps_per_epoch * (1 - 1e-14);
  length.total_steps = static_cast<int64_t>(std::clamp(std::ceil(steps), 1.0, 0x1p62));
  if (length.total_steps >= step) return length;
  return Invalid(
      "epochs is {}, which comes to {} steps, but the checkpoint is at step {}; raise it, or use a "
      "new folder",
      spec.epochs(), length.total_steps, step);
}

bool OutOfPatience(const TrainingView& training) {
  return training.spec.validate().has_patience() &&
         training.state.stale_validations() >= training.spec.validate().patience();
}

bool CanStopEarly(const TrainingView& training) {
  const v1::ValidateSpec& validate = training.spec.validate();
  const int64_t steps = training.length.total_steps - 1;
  const double by_epoch = std::floor(static_cast<double>(steps) * validate.per_epoch() /
                                     training.length.steps_per_epoch);
  const int64_t by_step = validate.every_steps() > 0 ? steps / validate.every_steps() : 0;
  // The first validation sets the score to beat.
  return by_epoch + static_cast<double>(by_step) > validate.patience();
}

bool IsComplete(const TrainingView& training) {
  return training.state.step() >= training.length.total_steps || OutOfPatience(training) ||
         RequestsOf(training).stop();
}

bool ValidationOwed(const TrainingView& training) {
  const int64_t last = training.state.validated_step();
  return Validates(training.spec) &&
         (OwedNow(training, training.spec.validate(), last) ||
          (RequestsOf(training).validate() && last < training.state.step()));
}

bool SampleOwed(const TrainingView& training) {
  return training.spec.has_sample() &&
         OwedNow(training, training.spec.sample(), training.state.sampled_step());
}

bool AveragedValidationOwed(const TrainingView& training) {
  return Validates(training.spec) && training.state.averaged_step() != training.state.step();
}

bool CheckpointDue(const TrainingView& training, int64_t since) {
  const int64_t step = training.state.step();
  return IntervalEnded(training, training.spec.checkpoint(), since, step) ||
         (step > since && (StepMustBeKept(training) || RequestsOf(training).checkpoint()));
}

bool IsScheduledCheckpoint(const TrainingView& training, int64_t step) {
  return IntervalEnded(training, training.spec.checkpoint(), step - 1, step);
}

int64_t CheckpointBefore(int64_t step, const std::set<int64_t>& checkpoints) {
  const auto later = checkpoints.lower_bound(step);
  return later == checkpoints.begin() ? 0 : *std::prev(later);
}

bool StepMustBeKept(const TrainingView& training) {
  const int64_t step = training.state.step();
  return training.state.best_step() == step ||
         (training.spec.checkpoint().average_last() > 1 && IsScheduledCheckpoint(training, step));
}

}  // namespace halfstep::coordinator
