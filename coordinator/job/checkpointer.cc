#include "coordinator/job/checkpointer.h"

#include <algorithm>
#include <utility>

#include "common/spec/protocol.h"

namespace halfstep::coordinator {

Status Checkpointer::CheckInvariants() const {
  if (pending_.has_value() == (state_ == State::kIdle))
    return absl::InternalError("the checkpointer's state does not fit its checkpoint");
  if (state_ == State::kCommitting && !pending_->writers.empty())
    return absl::InternalError("a checkpoint is committed before all its shards are written");
  return OkStatus();
}

void Checkpointer::Begin(PendingCheckpoint checkpoint) {
  HS_CHECK(state_ == State::kIdle);
  state_ = State::kSnapshotting;
  pending_ = std::move(checkpoint);
  pending_->manifest.set_format_version(kCheckpointFormatVersion);
  writer_error_ = OkStatus();
}

void Checkpointer::OnReport(WorkerId from, const worker::v1::Report& report) {
  if (!pending_ || !SameTask(report.task(), pending_->task) || report.saved().pending()) return;
  const auto writer = pending_->writers.extract(from);
  if (!writer) return;
  pending_->manifest.mutable_shards()->MergeFrom(report.saved().shards());
  if (report.has_saved()) return;
  const auto code = static_cast<StatusCode>(report.error().code());
  writer_error_.Update(Error(code == StatusCode::kOk ? StatusCode::kInternal : code,
                             "worker {}: {}", writer.mapped(), report.error().message()));
}

StatusOr<store::v1::Manifest> Checkpointer::BeginCommit() {
  HS_CHECK(state_ == State::kWriting && pending_->writers.empty());
  HS_RETURN_IF_ERROR(writer_error_);
  auto& shards = *pending_->manifest.mutable_shards();
  std::sort(
      shards.pointer_begin(), shards.pointer_end(),
      [](const store::v1::Shard* a, const store::v1::Shard* b) { return a->file() < b->file(); });
  HS_RETURN_IF_ERROR(CheckManifest(pending_->manifest));
  state_ = State::kCommitting;
  return pending_->manifest;
}

PendingCheckpoint Checkpointer::Finish() {
  state_ = State::kIdle;
  return std::exchange(pending_, std::nullopt).value();
}

void Checkpointer::OnCommand() {
  if (pending_) pending_->answers_command = false;
}

bool Checkpointer::AwaitDisk() {
  retry_delay_ = kSaveRetryInterval;
  failed_step_ = 0;
  return !std::exchange(awaits_disk_, true);
}

bool Checkpointer::OnDiskRecovered() { return std::exchange(awaits_disk_, false); }

void Checkpointer::ForgetFailures() {
  failed_step_ = 0;
  awaits_disk_ = false;
  retry_delay_ = {};
}

void Checkpointer::OnTick(absl::Duration elapsed) {
  retry_delay_ = std::max(retry_delay_ - elapsed, absl::ZeroDuration());
}

}  // namespace halfstep::coordinator
