// What this machine, or the container that the process is in, has to offer.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "common/status.h"

namespace halfstep {

// The cores that the process may use, within its affinity mask and its cgroup's quota.
int UsableCores();

// The memory that the process could still take without being killed for it.
int64_t AvailableMemoryBytes();

// The size of one core's second-level cache.
int64_t SecondLevelCacheBytes();

// Lets the process open as many files as it may. The usual 1,024 are too few for a socket to each
// worker.
void RaiseFileLimit();

// Memory that goes back to the system with the last copy of this. It asks for huge pages, which are
// far quicker to touch for the first time.
class HostBuffer {
 public:
  static StatusOr<HostBuffer> Allocate(int64_t bytes);

  std::span<std::byte> bytes() const { return {memory_.get(), memory_ ? size_ : 0}; }

 private:
  std::shared_ptr<std::byte> memory_;
  size_t size_ = 0;
};

}  // namespace halfstep
