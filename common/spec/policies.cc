#include "common/spec/policies.h"

#include "common/text.h"

namespace halfstep {

const Policy* PolicyOf(const v1::LossScaleSpec& spec) {
  if (!spec.policy().empty()) return FindRow(kPolicies, Lowercase(spec.policy()));
  // These keys alone are GradScaler's arguments.
  if (spec.has_window() || spec.has_growth_factor() || spec.has_backoff_factor())
    return FindRow(kPolicies, "torch");
  return kPolicies.data();
}

}  // namespace halfstep
