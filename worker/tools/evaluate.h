// `halfstep evaluate` on the native engine.
#pragma once

#include "worker/engine/workload.h"

namespace halfstep {

// Scores the probe's model on its job's validation data, as the job's own validation would.
Status EvaluateModel(Device& device, const worker::v1::ProbeTask& task, v1::ProbeResult& result);

}  // namespace halfstep
