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

// XXH3's 64-bit hash of a stream of bytes. It finds damage, not tampering.
class Checksum {
 public:
  Checksum();

  void Add(std::span<const std::byte> bytes);
  // Sixteen hex digits, as `xxhsum -H3` prints them.
  std::string Hex() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

std::string ChecksumOf(std::string_view bytes);
// It calls `on_block`, if that is given, as it goes.
StatusOr<std::string> ChecksumOf(const File& file, const std::function<void()>& on_block = nullptr);

}  // namespace halfstep
