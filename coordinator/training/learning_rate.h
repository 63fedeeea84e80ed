#pragma once

#include <cstdint>

#include "halfstep/v1/job_spec.pb.h"

namespace halfstep::coordinator {

// The learning rate of a step, counted from 1, of a resolved job. It depends on nothing else, so an
// attempt that is not applied cannot move it.
double LearningRate(const v1::JobSpec& spec, int64_t step, int64_t total_steps);

}  // namespace halfstep::coordinator
