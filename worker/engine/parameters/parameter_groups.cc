#include "worker/engine/parameters/parameter_groups.h"

#include "common/text.h"

namespace halfstep {

ParameterGroups::Settings ParameterGroups::Assign(const Parameter& parameter) {
  example_ = parameter.name;
  const double usual_decay = parameter.is_matrix() ? optimizer_.weight_decay() : 0;
  for (const v1::ParameterGroup& group : optimizer_.groups()) {
    bool member = false;
    for (const std::string& glob : group.match()) {
      if (!MatchesGlob(glob, parameter.name)) continue;
      matched_.insert(&glob);
      member = true;
    }
    if (member) {
      return {static_cast<float>(group.has_weight_decay() ? group.weight_decay() : usual_decay),
              static_cast<float>(group.lr_multiplier())};
    }
  }
  return {static_cast<float>(usual_decay)};
}

Status ParameterGroups::CheckAllMatched() const {
  for (int i = 0; i < optimizer_.groups_size(); ++i) {
    for (const std::string& glob : optimizer_.groups(i).match()) {
      if (matched_.contains(&glob)) continue;
      return Invalid(
          "optimizer.groups[{}].match has \"{}\", which matches no parameter{}; names are like {}",
          i, glob, i > 0 ? " that an earlier group has left" : "", example_);
    }
  }
  return OkStatus();
}

}  // namespace halfstep
