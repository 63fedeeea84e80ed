#pragma once

#include <fmt/format.h>

#include <algorithm>

#include "common/status.h"
#include "common/text.h"
#include "halfstep/v1/probe.pb.h"

namespace halfstep {

// Returns kResourceExhausted, with the remedies, unless `plan` fits in the workers' memory.
inline Status CheckFits(const v1::MemoryPlan& plan) {
  if (plan.fits()) return OkStatus();
  int64_t needed = 0;
  for (const v1::StagePlan& stage : plan.stages()) needed = std::max(needed, stage.peak_bytes());
  return Error(StatusCode::kResourceExhausted,
               "the job does not fit: on {} it needs {} of each at the least, and one has {} for "
               "tensors; {}",
               Count(plan.workers(), "worker"), FormatBytes(static_cast<double>(needed)),
               FormatBytes(static_cast<double>(plan.usable_bytes())),
               plan.remedies().empty()
                   ? "make the model smaller"
                   : fmt::format("it would fit with {}", fmt::join(plan.remedies(), "; or with ")));
}

}  // namespace halfstep
