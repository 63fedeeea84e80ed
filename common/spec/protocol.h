// What both ends of the worker stream agree on, beyond its messages.
#pragma once

#include <algorithm>

#include "common/spec/spec.h"
#include "common/text.h"
#include "halfstep/worker/v1/messages.pb.h"

namespace halfstep {

// A coordinator takes only workers that speak this version. Raise it with any change to the
// messages that the other end could misread.
inline constexpr int kProtocolVersion = 4;

// In a Fault, and in the history.
inline constexpr int kMaxSamplesInvolved = 16;

inline worker::v1::Fault MakeFault(v1::Cause cause, std::string_view tensor, double magnitude,
                                   int64_t place = 0) {
  worker::v1::Fault fault;
  fault.set_cause(cause);
  fault.set_tensor(std::string(tensor));
  fault.set_magnitude(magnitude);
  fault.set_place(static_cast<int32_t>(place));
  return fault;
}

inline bool SameTask(const worker::v1::TaskId& a, const worker::v1::TaskId& b) {
  return a.sequence() == b.sequence() && a.generation() == b.generation() &&
         a.job_id() == b.job_id();
}

inline bool BelongsTo(const worker::v1::RendezvousEntry& entry, const worker::v1::TaskId& task) {
  return entry.generation() == task.generation() && entry.job_id() == task.job_id();
}

}  // namespace halfstep
