// The code that reads what comes from outside. A target may be given any bytes at all. It must not
// crash or hang, and it throws if what it accepted is not sound.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace halfstep::fuzz {

struct Target {
  const char* name;
  bool (*run)(std::string_view input);  // Whether the input was accepted.
  std::vector<std::string> (*examples)();
};

std::span<const Target> Targets();

// worker_messages.cc.
bool PlayWorkers(std::string_view script);

}  // namespace halfstep::fuzz
