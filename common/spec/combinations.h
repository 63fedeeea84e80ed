// Settings that are each right, and are refused together.
#pragma once

#include <string>
#include <vector>

#include "common/status.h"
#include "halfstep/v1/job_spec.pb.h"

namespace halfstep {

// A key that is set, but means nothing under the choice that another key makes.
struct IdleKey {
  std::string section;   // "optimizer"
  std::string key;       // "beta1"
  std::string selector;  // "kind"
  std::string choice;    // "sgd"
};

// Returns the keys of `spec` that have no effect. `spec` need not be resolved.
std::vector<IdleKey> FindIdleKeys(const v1::JobSpec& spec);

// Refuses settings that contradict each other, and idle keys, so that every setting that is
// accepted has its effect. Each key of `spec` is resolved.
Status CheckCombinations(const v1::JobSpec& spec);

}  // namespace halfstep
