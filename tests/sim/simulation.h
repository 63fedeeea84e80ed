// Runs the coordinator's core and the workers' protocol in virtual time. One seed picks the jobs
// and every fault. After a stormy spell all is healed, and the jobs must end with a calm run's
// weights.
#pragma once

#include <map>
#include <string>

#include "tests/sim/world.h"

namespace halfstep::sim {

struct Summary {
  std::string violation;  // Empty if there was none.
  // How often things happened, so that a test can tell that the storms are worth the name.
  std::map<std::string, int64_t> counts;

  bool operator==(const Summary&) const = default;
};

// With `traces`, it prints every message and fault.
Summary Simulate(uint64_t seed, Bug bug = Bug::kNone, bool traces = false);

}  // namespace halfstep::sim
