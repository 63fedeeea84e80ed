// The parts of a job's time, by name.
#pragma once

#include <array>
#include <string_view>
#include <utility>

#include "halfstep/v1/history.pb.h"

namespace halfstep {

// Each part of `goodput` with its seconds, under the name that people and the metrics see.
inline std::array<std::pair<std::string_view, double>, 8> PartsOf(const v1::Goodput& goodput) {
  return {{{"training", goodput.training_seconds()},
           {"validation", goodput.validation_seconds()},
           {"checkpoints", goodput.checkpoint_seconds()},
           {"recovery", goodput.recovery_seconds()},
           {"retries", goodput.retry_seconds()},
           {"stragglers", goodput.straggler_seconds()},
           {"queueing", goodput.queue_seconds()},
           {"starting", goodput.start_seconds()}}};
}

}  // namespace halfstep
