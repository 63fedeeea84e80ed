#pragma once

#include <memory>
#include <string>

#include "kernels/backend.h"
#include "worker/collectives/communicator.h"
#include "worker/collectives/rendezvous.h"

namespace halfstep {

// Connects to every other rank over TCP, listening on `host`, for tensors in host memory. The
// collectives run on a thread of their own. Destroying the result ends its peers' collectives with
// an error. Cancelling `rendezvous`, which must outlive every Join, ends its own. The process must
// ignore SIGPIPE. `adder` is a CPU back end for that thread, since Gloo's own sums are not
// vectorised and know no BF16.
StatusOr<std::unique_ptr<Communicator>> ConnectGloo(Rendezvous& rendezvous, int rank, int size,
                                                    const std::string& host,
                                                    std::unique_ptr<Backend> adder);

}  // namespace halfstep
