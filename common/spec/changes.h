// How a job may change between a checkpoint and its resumption.
#pragma once

#include <string>
#include <vector>

#include "common/status.h"
#include "halfstep/v1/job_spec.pb.h"

namespace halfstep {

// One line for each key that differs: "optimizer.lr: 0.001 -> 0.0005".
std::vector<std::string> ListChanges(const v1::JobSpec& before, const v1::JobSpec& after);

// The spec with which a job goes on from a checkpoint that `before` wrote at `step`: `after`, with
// the choices of the first start where it leaves them open. Refuses a change that the checkpoint
// cannot carry on through. Both specs are resolved.
StatusOr<v1::JobSpec> CarryOn(const v1::JobSpec& before, v1::JobSpec after, int64_t step);

// Whether one of ListChanges' lines makes it another model.
bool ChangesModel(const std::string& change);

}  // namespace halfstep
