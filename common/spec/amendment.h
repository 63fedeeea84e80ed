#pragma once

#include "common/status.h"
#include "halfstep/v1/job_spec.pb.h"

namespace halfstep {

// A resolved job with some of its keys changed, resolved again. A resolved job cannot tell a
// default from a choice, so the keys whose defaults depend on one that changes start afresh.
StatusOr<v1::JobSpec> Amend(v1::JobSpec spec, const v1::Amendment& amendment);

}  // namespace halfstep
