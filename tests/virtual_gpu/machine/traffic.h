#pragma once

#include <array>
#include <cstddef>
#include <list>
#include <unordered_map>
#include <vector>

#include "tests/virtual_gpu/machine/counters.h"

namespace halfstep::virtual_gpu {

// What a warp's accesses would cost, by the rules in the CUDA C++ Best Practices Guide: global
// memory moves in sectors of 32 bytes, and shared memory has 32 banks of 4. There is one cache, as
// large as a multiprocessor's, which drops the sector that has gone unused for longest.
class Traffic {
 public:
  enum Kind : uint8_t { kRead, kWrite, kShared };

  void BeginKernel();
  void Note(Kind kind, uint64_t address, size_t bytes);
  // Counts the accesses since the last call as one instruction's.
  void EndInstruction(Counters& counters);

 private:
  struct Access {
    uint64_t address;
    size_t bytes;
  };

  // Returns whether it was there already.
  bool Cache(uint64_t sector);
  void CountGlobal(Kind kind, Counters& counters);
  void CountShared(Counters& counters) const;

  std::array<std::vector<Access>, kShared + 1> accesses_;
  std::list<uint64_t> cached_;  // The latest first.
  std::unordered_map<uint64_t, std::list<uint64_t>::iterator> places_;
};

}  // namespace halfstep::virtual_gpu
