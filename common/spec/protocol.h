// What both ends of the worker stream agree on, beyond its messages.
#pragma once

#include <algorithm>

#include "common/spec/spec.h"
#include "common/text.h"
#include "halfstep/worker/v1/messages.pb.h"

namespace halfstep {

// A coordinator takes only workers that speak this version. Raise it with any change to the
// messages that the other end could misread.
inline constexpr int kProtocolVersion = 5;

// The most samples that a Fault, or a line of the history, names as involved.
inline constexpr int kMaxSamplesInvolved = 16;

// The most of a worker's log line that is sent and kept.
inline constexpr size_t kMaxLogEntryBytes = 4000;
// The most metrics that one report may have, beside the loss.
inline constexpr int kMaxNamedSums = 64;

// Adds `value` to the metric `name` in `scores`. `weighted` is as in NamedSum.
inline void AddToSum(worker::v1::Scores& scores, const std::string& name, double value,
                     bool weighted) {
  auto& sums = *scores.mutable_sums();
  const auto found = std::find_if(sums.begin(), sums.end(), [&](const worker::v1::NamedSum& sum) {
    return sum.name() == name;
  });
  worker::v1::NamedSum& sum = found != sums.end() ? *found : *sums.Add();
  sum.set_name(name);
  sum.set_value(sum.value() + value);
  sum.set_weighted(weighted);
}

// The tokens that the model read in `attempt`. Of a script only the targets are known.
inline int64_t ProcessedTokens(const v1::AttemptEvent& attempt) {
  return attempt.has_processed_tokens() ? attempt.processed_tokens() : attempt.tokens();
}

// Whether a generation of this many `ranks` is to report digests with `plan`. State leaves a
// replica in a transfer, a snapshot and an export, and is not to spread unless it is good.
inline bool WantsDigest(const worker::v1::Plan& plan, int ranks,
                        const worker::v1::ProgressRecord& record) {
  const bool copies = plan.has_form() || plan.has_snapshot() || plan.has_export_();
  return plan.has_compare() || (copies && (ranks > 1 || record.has_digest()));
}

// Tells a worker that the job `job_id` is done with it, up to this `generation`.
inline worker::v1::Directive ReleaseFrom(const std::string& job_id, int64_t generation) {
  worker::v1::Directive directive;
  directive.set_release(job_id);
  directive.set_released_generation(generation);
  return directive;
}

// A fault in `tensor`. The arguments are as the fields of the same names.
inline worker::v1::Fault MakeFault(v1::Cause cause, std::string_view tensor, double magnitude,
                                   int64_t place = 0) {
  worker::v1::Fault fault;
  fault.set_cause(cause);
  fault.set_tensor(std::string(tensor));
  fault.set_magnitude(magnitude);
  fault.set_place(static_cast<int32_t>(place));
  return fault;
}

// Whether two ids name the same task.
inline bool SameTask(const worker::v1::TaskId& a, const worker::v1::TaskId& b) {
  return a.sequence() == b.sequence() && a.generation() == b.generation() &&
         a.job_id() == b.job_id();
}

// Whether `entry` is for the generation that `task` is in.
inline bool BelongsTo(const worker::v1::RendezvousEntry& entry, const worker::v1::TaskId& task) {
  return entry.generation() == task.generation() && entry.job_id() == task.job_id();
}

}  // namespace halfstep
