// What both ends of the worker stream agree on, beyond its messages.
#pragma once

#include <algorithm>

#include "common/job/spec.h"
#include "common/text.h"
#include "halfstep/v1/worker_service.pb.h"

namespace halfstep {

inline constexpr int kProtocolVersion = 3;
inline constexpr int kOldestProtocolVersion = 1;
inline constexpr int kProtocolOfProbes = 2;
// Heartbeats, digests, background snapshots, and replicas that outlast a connection.
inline constexpr int kProtocolOfRecovery = 3;
// Jobs for which GoesBeyondBytes holds, and the probes that generate or plan.
inline constexpr int kProtocolOfPretrained = 3;

// In a Fault, and in the history.
inline constexpr int kMostSamplesInvolved = 16;

// Whether a job is more than GPT-2 from scratch, on the bytes of plain text, whole on each worker.
inline bool GoesBeyondBytes(const v1::JobSpec& spec) {
  const v1::ModelSpec& model = spec.model();
  const v1::DataSpec& data = spec.data();
  const auto type = model.config().fields().find("model_type");
  const auto is_plain = [](const std::string& path) {
    return !MatchesAny(std::vector<std::string>{"*.gz", "*.jsonl", "*.bin"}, Lowercase(path));
  };
  return IsSplit(spec) || model.has_pretrained() || type == model.config().fields().end() ||
         Lowercase(type->second.string_value()) != "gpt2" || !model.trainable().empty() ||
         !model.layers().empty() || model.recompute() || model.has_lora() ||
         data.tokenizer() != kByteTokenizer || !data.train_targets().empty() ||
         !data.valid_targets().empty() || data.has_valid_fraction() || data.has_format() ||
         data.has_text_field() || data.has_target_field() ||
         !std::ranges::all_of(DataPaths(spec), is_plain) || spec.batch().has_tokens() ||
         spec.label_smoothing() > 0 || spec.has_sample() || spec.export_().has_dtype() ||
         spec.checkpoint().average_last() > 1 || spec.validate().has_beam_size() ||
         spec.validate().has_length_penalty() || spec.validate().has_metric();
}

// The oldest protocol whose workers give every setting of a resolved job its effect.
inline int ProtocolNeededBy(const v1::JobSpec& spec) {
  if (GoesBeyondBytes(spec)) return kProtocolOfPretrained;
  if (spec.workers().compare_every_steps() != kDefaultCompareSteps ||
      spec.workers().stall_seconds() != kDefaultStallSeconds ||
      std::ranges::count(spec.drills(), "corrupt_replica", &v1::Drill::fault) > 0)
    return kProtocolOfRecovery;
  const v1::PrecisionSpec& precision = spec.precision();
  const bool first =
      (precision.recipe() == "fp16" || precision.recipe() == "fp32") &&
      precision.reduce() == "fp32" && !precision.reduce_check() &&
      precision.reduce_bucket_bytes() == kDefaultBucketBytes &&
      spec.loss_scale().policy() != "adaptive" && spec.loss_scale().multiplies() == "mean" &&
      spec.optimizer().groups().empty() && spec.drills().empty() && !spec.has_epochs();
  return first ? 1 : 2;
}

// A job as a worker of an earlier protocol knows it, since it would refuse a key that it does not.
inline void LeaveOutLaterKeys(v1::JobSpec& spec) {
  spec.mutable_workers()->clear_compare_every_steps();
  spec.mutable_workers()->clear_stall_seconds();
  spec.mutable_workers()->clear_pipeline_stages();
  spec.mutable_workers()->clear_shard_optimizer();
  spec.mutable_model()->clear_recompute();
  spec.clear_label_smoothing();
  spec.clear_export_();
  spec.mutable_validate()->clear_per_epoch();
  spec.mutable_validate()->clear_patience();
  spec.mutable_checkpoint()->clear_per_epoch();
  spec.mutable_checkpoint()->clear_average_last();
}

inline v1::Fault MakeFault(v1::Cause cause, std::string_view tensor, double magnitude,
                           int64_t place = 0) {
  v1::Fault fault;
  fault.set_cause(cause);
  fault.set_tensor(std::string(tensor));
  fault.set_magnitude(magnitude);
  fault.set_place(static_cast<int32_t>(place));
  return fault;
}

inline bool SameTask(const v1::TaskId& a, const v1::TaskId& b) {
  return a.sequence() == b.sequence() && a.generation() == b.generation() &&
         a.job_id() == b.job_id();
}

inline bool BelongsTo(const v1::RendezvousEntry& entry, const v1::TaskId& task) {
  return entry.generation() == task.generation() && entry.job_id() == task.job_id();
}

}  // namespace halfstep
