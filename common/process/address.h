#pragma once

#include <string>
#include <string_view>

#include "common/status.h"

namespace halfstep {

// Where a coordinator listens, and clients look for it, unless they are told otherwise.
inline constexpr const char* kDefaultCoordinator = "127.0.0.1:7420";

// A host and a TCP port.
struct Address {
  std::string host;  // A name or an IP address, without brackets.
  int port = 0;      // 0 asks a server to choose a free one.

  // Parses `text`, which is "HOST:PORT" or "[IPV6]:PORT".
  static StatusOr<Address> Parse(std::string_view text);

  // Returns the address in the form that Parse reads.
  std::string ToString() const;
  // Returns whether the host is this machine's loopback interface.
  bool IsLoopback() const;
};

}  // namespace halfstep
