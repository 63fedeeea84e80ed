// Finds races and uninitialised reads. It goes by what is ordered, not by what happened to run
// first, so a race shows on every run.
#pragma once

#include <array>
#include <cstdint>
#include <cstdlib>
#include <memory>

namespace halfstep::virtual_gpu {

inline constexpr int kMaxStreams = 32;
// For each stream, how many of its operations come before.
using Clock = std::array<uint32_t, kMaxStreams>;

struct Actor {
  uint32_t tick = 0;  // The operation's place in its stream, from 1; 0 is no one.
  uint32_t block = 0;
  uint32_t phase = 0;  // The barriers that its block has passed.
  uint16_t thread : 10 = 0;
  uint16_t stream : 6 = 0;
  uint16_t warp_phase = 0;  // Those that its warp has.
};

// The history of a range of memory, in cells of two bytes.
class Shadow {
 public:
  explicit Shadow(size_t bytes);

  void Read(size_t offset, size_t bytes, const Actor& actor, const Clock& clock);
  void Write(size_t offset, size_t bytes, const Actor& actor, const Clock& clock);
  // An atomic access, which races with any other kind but not with the same kernel's atomics.
  void Update(size_t offset, size_t bytes, Actor actor, const Clock& clock);

 private:
  struct Cell {
    Actor writer;
    Actor reader;
    Actor other_reader;  // The farthest earlier one that `reader` is not ordered after.
  };

  std::unique_ptr<Cell[], decltype(&std::free)> cells_;
};

}  // namespace halfstep::virtual_gpu
