#pragma once

#include <compare>
#include <cstdint>

#include "halfstep/worker/v1/messages.pb.h"

namespace halfstep::coordinator {

// Names a job's weights by the task that made them: an attempt that was applied, or the FormTask
// that loaded them. Later weights compare as greater. The default stands for no weights.
struct WeightVersion {
  int64_t generation = 0;
  int64_t sequence = 0;

  // The version that `task` would make.
  static WeightVersion Of(const worker::v1::TaskId& task) {
    return {task.generation(), task.sequence()};
  }
  auto operator<=>(const WeightVersion&) const = default;
};

}  // namespace halfstep::coordinator
