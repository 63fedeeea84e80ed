// The training state that a job starts or resumes with, and the check that its workers have the
// data and the model which that state belongs to.
#pragma once

#include <string>
#include <vector>

#include "common/status.h"
#include "halfstep/store/v1/job_record.pb.h"
#include "halfstep/worker/v1/messages.pb.h"

namespace halfstep::coordinator {

// What a job goes on from when no worker holds its weights.
struct StartingPoint {
  const store::v1::Manifest* checkpoint = nullptr;  // Null for the start.
  // The state of the kept checkpoint with the lowest validation loss, or null. If early stopping is
  // new since `checkpoint`, that loss is the one to beat.
  const store::v1::TrainingState* lowest_loss = nullptr;
  // Attempts go on above this one, so that no number is used twice after a rollback.
  int64_t highest_attempt = 0;
};

// The state with which training under the resolved `spec` goes on from `point`.
store::v1::TrainingState StartingState(const v1::JobSpec& spec, const store::v1::Setbacks& setbacks,
                                       const StartingPoint& point);

// Refuses a worker whose data or model is not what `state` has been trained with, and notes in a
// new `state` what they are. Other validation data is accepted only from the `first_load` of a
// checkpoint. Adds to `notes` what the user should know of.
Status CheckInputs(const v1::JobSpec& spec, const worker::v1::Formed& formed, bool first_load,
                   store::v1::TrainingState& state, std::vector<std::string>& notes);

}  // namespace halfstep::coordinator
