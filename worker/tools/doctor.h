#pragma once

#include "halfstep/worker/v1/messages.pb.h"
#include "worker/engine/back_ends.h"

namespace halfstep {

// Checks what training on this machine depends on, and prints the findings, as JSON if `json`.
// Returns an error if any check failed; warnings do not count.
Status RunDoctor(const DeviceRequest& request, bool json);

// Runs the doctor's checks on a cluster's worker, adding the volume and an all-reduce among the
// probe's workers. Failed checks go into `result`; an error means that the checks could not be run.
Status RunCheckup(Device& device, const worker::v1::ProbeTask& task,
                  const std::shared_ptr<Rendezvous>& rendezvous, const std::string& host,
                  v1::Checkup& result);

}  // namespace halfstep
