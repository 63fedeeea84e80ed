#pragma once

#include <cstdint>

namespace halfstep::virtual_gpu {

// Since the process began.
struct Counters {
  int64_t launches = 0;     // Of kernels, cuBLASLt's and NCCL's among them.
  int64_t allocations = 0;  // Of device or pinned memory.
  int64_t host_waits = 0;   // Times that the host asked after work which had not ended.
  int64_t bytes_read = 0;   // Of global memory, by our own kernels, with no allowance for caches.
  int64_t bytes_written = 0;
  int64_t tensor_core_products = 0;
  int64_t instructions = 0;  // Of PTX, each once for all the lanes that ran it together.

  // These need VIRTUAL_GPU_TRAFFIC=1.
  int64_t bytes_moved = 0;         // Whole sectors that were written, or read and not in the cache.
  int64_t memory_bound_bytes = 0;  // The part of that in kernels that use no tensor core.
  int64_t bytes_coalesced =
      0;  // Read or written 16 at a time, by a warp that uses half a line or more.
  int64_t bank_conflicts = 0;  // Extra turns that accesses to shared memory took.
};

}  // namespace halfstep::virtual_gpu

// Tests look this up with dlsym, which also tells them that the GPU is virtual.
extern "C" void ReadVirtualGpuCounters(halfstep::virtual_gpu::Counters* counters);
