// When a job's training ends, and when its validations, samples and checkpoints come due.
#pragma once

#include <set>

#include "common/status.h"
#include "halfstep/store/v1/checkpoint.pb.h"

namespace halfstep::coordinator {

// The length of a job's training. For a job in epochs it is known once a worker has read the data.
struct RunLength {
  int64_t total_steps = 0;
  double steps_per_epoch = 1;
};

// Where a job's training stands, as an argument for the functions of this folder. It refers to a
// resolved spec and a state that others own, so it must not be kept past the call.
struct TrainingView {
  const v1::JobSpec& spec;
  const store::v1::TrainingState& state;
  RunLength length;
};

// The length of training on data that has this many `samples`. Refuses a job in epochs that would
// end before `step`, which it has already reached.
StatusOr<RunLength> MeasureRun(const v1::JobSpec& spec, int64_t samples, int64_t step);

// Whether a script has asked for anything after the current step.
inline bool HasRequests(const store::v1::TrainingState& state) {
  return state.has_requests() && state.requests_step() == state.step();
}

// Whether early stopping has ended the training.
bool OutOfPatience(const TrainingView& training);
// Whether the job validates often enough for its patience to run out before its last step.
bool CanStopEarly(const TrainingView& training);
// Whether no step is left, because the last has been taken or early stopping or a script has
// ended the training.
bool IsComplete(const TrainingView& training);

// Whether the current step is due a validation, and has not had it.
bool ValidationOwed(const TrainingView& training);
// Whether the current step is due generated samples, and has not had them.
bool SampleOwed(const TrainingView& training);
// Whether the mean of the last checkpoints has yet to be validated at the current step.
bool AveragedValidationOwed(const TrainingView& training);

// Whether a checkpoint has come due after the step `since`. One that was cut short is thus still
// due.
bool CheckpointDue(const TrainingView& training, int64_t since);
// Whether the job's checkpoint interval, or its end, asks for a checkpoint at `step`.
bool IsScheduledCheckpoint(const TrainingView& training, int64_t step);
// The newest of `checkpoints` from before `step`, or 0 if there is none.
int64_t CheckpointBefore(int64_t step, const std::set<int64_t>& checkpoints);
// Whether the job's result may be made from the current step's checkpoint, so that no later
// checkpoint can stand in for it.
bool StepMustBeKept(const TrainingView& training);

}  // namespace halfstep::coordinator
