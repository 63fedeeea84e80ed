#pragma once

#include <set>
#include <string>

#include "common/status.h"
#include "halfstep/v1/job_spec.pb.h"
#include "worker/engine/autograd/parameter.h"

namespace halfstep {

// Gives each parameter the settings of the first group that matches its name.
class ParameterGroups {
 public:
  // One parameter's weight decay, and the factor on its learning rate.
  struct Settings {
    float weight_decay = 0;
    float rate_factor = 1;
  };

  // `optimizer` is resolved, and must outlive this.
  explicit ParameterGroups(const v1::OptimizerSpec& optimizer) : optimizer_(optimizer) {}

  // Returns the settings of `parameter`, and notes which globs matched it.
  Settings Assign(const Parameter& parameter);
  // Refuses a glob that has matched no parameter in Assign, which is most often a typo.
  Status CheckAllMatched() const;

 private:
  const v1::OptimizerSpec& optimizer_;
  std::set<const std::string*> matched_;
  std::string example_;
};

}  // namespace halfstep
