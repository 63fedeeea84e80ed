#pragma once

#include "common/spec/yaml.h"
#include "halfstep/v1/job_spec.pb.h"

namespace halfstep {

// Fills a spec from the tree `root`, by the spec's own schema. Keys may be in any letter case, a
// null leaves a key unset, and one value may stand for a list of one. An error names the key and
// its line.
StatusOr<v1::JobSpec> ReadSpec(const YamlNode& root);

// Returns whether `a` and `b` spell the same key, as "every_steps", "Every_Steps" and "everySteps"
// do.
bool SameKey(const std::string& a, const std::string& b);

}  // namespace halfstep
