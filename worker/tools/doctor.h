#pragma once

#include "halfstep/worker/v1/messages.pb.h"
#include "worker/engine/back_ends.h"

namespace halfstep {

// Checks what training on this machine depends on, and prints a line for each finding. An error if
// any check failed; warnings do not count.
Status RunDoctor(const DeviceRequest& request, bool json);

// The same for a worker on a cluster, with the volume, and an all-reduce among the probe's workers.
// An error only if that could not be done.
Status RunCheckup(Device& device, const worker::v1::ProbeTask& task,
                  const std::shared_ptr<Rendezvous>& rendezvous, const std::string& host,
                  v1::Checkup& result);

}  // namespace halfstep
