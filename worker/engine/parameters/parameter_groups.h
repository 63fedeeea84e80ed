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
  struct Settings {
    float weight_decay = 0;
    float rate_factor = 1;
  };

  // `optimizer` is resolved, and must outlive this.
  explicit ParameterGroups(const v1::OptimizerSpec& optimizer) : optimizer_(optimizer) {}

  Settings Assign(const Parameter& parameter);
  // Refuses a glob that has been given no parameter, which is most often a slip.
  Status CheckAllMatched() const;

 private:
  const v1::OptimizerSpec& optimizer_;
  std::set<const std::string*> matched_;
  std::string example_;
};

}  // namespace halfstep
