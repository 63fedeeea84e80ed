#include "coordinator/job/pending_checkpoint.h"

#include <algorithm>

#include "common/spec/protocol.h"

namespace halfstep::coordinator {

PendingCheckpoint::PendingCheckpoint(worker::v1::TaskId task, Path staging, const v1::JobSpec& spec,
                                     const store::v1::TrainingState& state,
                                     std::map<WorkerId, std::string> writers)
    : task_(std::move(task)), staging_(std::move(staging)), writers_(std::move(writers)) {
  manifest_.set_format_version(kCheckpointFormatVersion);
  *manifest_.mutable_spec() = spec;
  *manifest_.mutable_state() = state;
}

void PendingCheckpoint::OnReport(WorkerId from, const worker::v1::Report& report) {
  if (!SameTask(report.task(), task_) || report.saved().pending()) return;
  const auto writer = writers_.extract(from);
  if (!writer) return;
  manifest_.mutable_shards()->MergeFrom(report.saved().shards());
  if (report.has_saved()) return;
  const auto code = static_cast<StatusCode>(report.error().code());
  error_.Update(Error(code == StatusCode::kOk ? StatusCode::kInternal : code, "worker {}: {}",
                      writer.mapped(), report.error().message()));
}

StatusOr<store::v1::Manifest> PendingCheckpoint::Finish() {
  HS_RETURN_IF_ERROR(error_);
  auto& shards = *manifest_.mutable_shards();
  std::sort(
      shards.pointer_begin(), shards.pointer_end(),
      [](const store::v1::Shard* a, const store::v1::Shard* b) { return a->file() < b->file(); });
  HS_RETURN_IF_ERROR(CheckManifest(manifest_));
  return manifest_;
}

}  // namespace halfstep::coordinator
