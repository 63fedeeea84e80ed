// What libhalfstep_nccl.so exports. It uses none of NCCL's types, so the worker can include it.
#pragma once

#include <memory>

#include "kernels/backend.h"
#include "worker/collectives/communicator.h"
#include "worker/collectives/rendezvous.h"

namespace halfstep {

struct NcclModule {
  // As 22803 for 2.28.3.
  int (*version)();
  // `backend` is a CUDA one that no other rank shares, and must outlive the communicator. NCCL does
  // not notice a dead peer, so cancelling the rendezvous is what aborts its collectives.
  StatusOr<std::unique_ptr<Communicator>> (*connect)(Backend& backend,
                                                     std::shared_ptr<Rendezvous> rendezvous,
                                                     int rank, int size);
};

}  // namespace halfstep

extern "C" const halfstep::NcclModule kHalfstepNccl;
