// What libhalfstep_nccl.so exports. Free of NCCL's types, so the worker can include this header.
#pragma once

#include <memory>

#include "kernels/backend.h"
#include "worker/collectives/communicator.h"
#include "worker/collectives/rendezvous.h"

namespace halfstep {

// The entry points of the NCCL communicator, which the worker loads at run time.
struct NcclModule {
  // Returns NCCL's version, as 22803 for 2.28.3.
  int (*version)();
  // Connects as `rank` of `size`. `backend` is a CUDA one that no other rank shares, and must
  // outlive the communicator. NCCL does not notice a dead peer, so cancelling `rendezvous` is what
  // aborts the collectives.
  StatusOr<std::unique_ptr<Communicator>> (*connect)(Backend& backend,
                                                     std::shared_ptr<Rendezvous> rendezvous,
                                                     int rank, int size);
};

}  // namespace halfstep

// The symbol that the worker looks up after loading libhalfstep_nccl.so.
extern "C" const halfstep::NcclModule kHalfstepNccl;
