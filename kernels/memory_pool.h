#pragma once

#include <map>
#include <memory>
#include <memory_resource>
#include <vector>

#include "kernels/backend.h"

namespace halfstep {

// Keeps released device memory for reuse, so that a step that repeats allocates nothing, on the
// device or on the host. Reuse is safe at once because a back end runs its calls in order.
//
// For one thread. The pool must outlive the blocks that it hands out.
class MemoryPool {
 public:
  explicit MemoryPool(Backend& backend) : backend_(backend) {}
  MemoryPool(const MemoryPool&) = delete;
  MemoryPool& operator=(const MemoryPool&) = delete;
  ~MemoryPool() { Trim(); }

  // Returns a block of at least `bytes`, which goes back to the pool when its last owner lets go.
  StatusOr<std::shared_ptr<std::byte>> Take(int64_t bytes);

  // Gives the idle blocks back to the back end.
  void Trim();

  // Returns the size of all blocks, in use or idle.
  int64_t held_bytes() const { return held_bytes_; }
  // Returns the most memory that the pool may hold.
  int64_t limit_bytes() const { return limit_bytes_; }
  void set_limit_bytes(int64_t bytes) { limit_bytes_ = bytes; }

 private:
  Backend& backend_;
  std::map<int64_t, std::vector<std::byte*>> idle_;  // By size. The last is the warmest in cache.
  std::pmr::unsynchronized_pool_resource owners_;
  int64_t held_bytes_ = 0;
  int64_t limit_bytes_ = INT64_MAX;
};

}  // namespace halfstep
