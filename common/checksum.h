#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "common/files.h"

struct XXH3_state_s;

namespace halfstep {

// Computes XXH3's 64-bit hash of a stream of bytes. The hash detects damage, not tampering.
class Checksum {
 public:
  Checksum();

  // Returns a checksum of the stream so far, which goes on apart from this one.
  Checksum Fork() const;

  // Appends `bytes` to the stream.
  void Add(std::span<const std::byte> bytes);
  // Returns the hash of the stream so far in sixteen hex digits, as `xxhsum -H3` prints it.
  std::string Hex() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

// Returns the hash of `bytes`, in the form of Checksum::Hex.
std::string ChecksumOf(std::string_view bytes);
// Returns the hash of all of `file`. Calls `on_block`, if given, for each block that is read.
StatusOr<std::string> ChecksumOf(const File& file, const std::function<void()>& on_block = nullptr);

}  // namespace halfstep
