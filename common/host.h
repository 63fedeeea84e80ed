// What this machine, or the container that the process is in, has to offer.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "common/status.h"

namespace halfstep {

// Returns how many cores the process may use, within its affinity mask and its cgroup's quota.
int UsableCores();

// Returns how much more memory the process could take without being killed for it.
int64_t AvailableMemoryBytes();

// Returns the size of one core's second-level cache.
int64_t SecondLevelCacheBytes();

// Raises the limit on open files to the hard limit. The usual 1,024 are too few for a socket to
// each worker.
void RaiseFileLimit();

// Host memory that copies of a HostBuffer share, and that goes back to the system with the last
// copy. The buffer asks for huge pages, which are far quicker to touch for the first time.
class HostBuffer {
 public:
  // Maps `bytes` of memory, or returns an error if the system refuses.
  static StatusOr<HostBuffer> Allocate(int64_t bytes);

  std::span<std::byte> bytes() const { return {memory_.get(), memory_ ? size_ : 0}; }

 private:
  std::shared_ptr<std::byte> memory_;
  size_t size_ = 0;
};

}  // namespace halfstep
