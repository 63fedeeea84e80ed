// Jobs whose model, optimizer and data are a Python script's.
#pragma once

#include "common/status.h"
#include "halfstep/v1/job_spec.pb.h"

namespace halfstep {

// Refuses the keys that a script decides for itself or cannot honour, and fills in the defaults in
// which its job differs from any other. `spec` has a `script`, and need not be resolved.
void ResolveScript(v1::JobSpec& spec, Status& status);

}  // namespace halfstep
