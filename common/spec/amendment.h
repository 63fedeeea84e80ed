#pragma once

#include "common/status.h"
#include "halfstep/v1/job_spec.pb.h"

namespace halfstep {

// Applies `amendment` to the resolved job `spec`, and resolves the result. A resolved job cannot
// tell a default from a choice, so the keys whose defaults depend on a changed key start afresh.
StatusOr<v1::JobSpec> Amend(v1::JobSpec spec, const v1::Amendment& amendment);

}  // namespace halfstep
