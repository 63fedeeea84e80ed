#include "kernels/memory_pool.h"

#include <algorithm>
#include <bit>

namespace halfstep {
namespace {

// Rounds up by at most an eighth, and at most 2 MiB, so that batches of nearly equal length share
// their blocks.
int64_t SizeClass(int64_t bytes) {
  const auto power = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)));
  return RoundUp(std::max<int64_t>(bytes, 1), std::clamp<int64_t>(power / 8, 256, 2 << 20));
}

}  // namespace

StatusOr<std::shared_ptr<std::byte>> MemoryPool::Take(int64_t bytes) {
  const int64_t size = SizeClass(bytes);
  std::vector<std::byte*>& idle = idle_[size];
  if (idle.empty()) {
    const auto allocate = [&]() -> StatusOr<std::byte*> {
      if (size > limit_bytes_ - held_bytes_)
        return absl::ResourceExhaustedError("that is over the worker's --memory-limit");
      return backend_.Allocate(size);
    };
    StatusOr<std::byte*> fresh = allocate();
    if (!fresh.ok()) {
      Trim();
      fresh = allocate();
    }
    HS_RETURN_IF_ERROR(fresh.status());
    idle.push_back(*fresh);
    held_bytes_ += size;
  }
  std::byte* block = idle.back();
  idle.pop_back();
  return std::shared_ptr<std::byte>(
      block, [&idle](std::byte* released) { idle.push_back(released); },
      std::pmr::polymorphic_allocator<>(&owners_));
}

void MemoryPool::Trim() {
  for (auto& [size, blocks] : idle_) {
    for (std::byte* block : blocks) backend_.Free(block, size);
    held_bytes_ -= size * std::ssize(blocks);
    blocks.clear();
  }
}

}  // namespace halfstep
