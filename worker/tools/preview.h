// `halfstep preview` on the native engine.
#pragma once

#include "common/status.h"
#include "halfstep/worker/v1/messages.pb.h"

namespace halfstep {

// Describes the first samples of the probe's job, from the very batches that it would train on.
Status Preview(const worker::v1::ProbeTask& task, v1::ProbeResult& result);

}  // namespace halfstep
