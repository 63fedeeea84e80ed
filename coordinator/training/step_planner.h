// The tasks that a job's training calls for. They depend only on the spec and the training state,
// and never on the workers. A task that is cut short is therefore planned again just as it was.
#pragma once

#include "common/recipe.h"
#include "coordinator/training/timetable.h"
#include "halfstep/worker/v1/messages.pb.h"

namespace halfstep::coordinator {

// The recipe of the next attempt: the job's own, or FP32 during the warm-up and after some faults.
const Recipe& NextRecipe(const TrainingView& training);
// Whether the next attempt's gradients are summed over the workers under a scale of their own.
bool ScalesWire(const TrainingView& training);

// The next attempt, with its samples and its loss scale.
worker::v1::TrainTask PlanAttempt(const TrainingView& training);
// A validation of the current weights.
worker::v1::EvaluateTask PlanValidation(const TrainingView& training);
// Answers to the job's prompts from the current weights.
worker::v1::SampleTask PlanSample(const TrainingView& training);

}  // namespace halfstep::coordinator
