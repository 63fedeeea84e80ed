// A Job's checkpoints and exports.

#include <algorithm>

#include "common/job/spec.h"
#include "common/text.h"
#include "coordinator/core/job.h"

namespace halfstep::coordinator {

void Job::ReadFolder(Context& context) {
  if (draft_) return;  // It is in the staging area, and may be the checkpoint to go on from.
  disk_work_ = DiskWork::kOpen;
  OpenFolder open{view().id(), folder(), record_.generation() == 0};
  if (record_.setbacks().retiring()) open.last_step = record_.setbacks().rollback_step();
  open.keeps_retired = record_.setbacks().keeps_retired();
  open.tentative = record_.setbacks().tentative();
  context.effects.emplace_back(std::move(open));
}

void Job::OnFolderOpened(Context& context, StatusOr<FolderContents> contents) {
  disk_work_ = DiskWork::kNone;
  if (!contents.ok()) {
    source_.emplace(contents.status());
    // It must not train while checkpoints from a course that it has left are there.
    if (record_.setbacks().retiring() && crew_.holds_state())
      End(context, v1::JOB_STATE_FAILED, contents.status());
    return Advance(context);
  }
  const bool tentative = record_.setbacks().tentative();
  if (!tentative) {
    record_.mutable_setbacks()->set_retiring(false);
    record_.mutable_setbacks()->set_keeps_retired(false);
  }
  free_bytes_ = contents->free_bytes;
  source_.emplace(ledger_.Open(std::move(contents->checkpoints)));
  // The coordinator before us may have died between a commit and its line.
  const int64_t newest = ledger_.steps().empty() ? 0 : *ledger_.steps().rbegin();
  if (newest > saved_step() && newest <= view().progress().step() &&
      record_.setbacks().has_earliest_step()) {
    v1::Event event;
    event.mutable_checkpoint()->set_step(newest);
    Note(context, std::move(event));
  }
  if (!tentative && (source_->ok() || crew_.holds_state())) ListCheckpoints();
  if (training_ && crew_.holds_state()) source_.reset();
  Save(context);
  Advance(context);
}

void Job::ListCheckpoints() {
  job().mutable_checkpoints()->Assign(ledger_.steps().begin(), ledger_.steps().end());
  job().clear_best_checkpoint();
  if (const std::optional<int64_t> best = ledger_.best()) job().set_best_checkpoint(*best);
}

Status Job::CheckSpace(Context& context, const v1::Formed& formed) {
  const int64_t total = training_->total_steps();
  if (formed.checkpoint_bytes() <= 0 || step() >= total) return OkStatus();
  const auto one = static_cast<double>(formed.checkpoint_bytes());
  const double model = 4 * static_cast<double>(formed.parameters());
  const auto free = static_cast<double>(free_bytes_);
  if (free < one + model) {
    return Error(StatusCode::kResourceExhausted,
                 "{} has {} free, but one checkpoint takes {} and the model {}; make room there",
                 folder().root.string(), FormatBytes(free), FormatBytes(one), FormatBytes(model));
  }
  // One is written before the oldest goes, and the best may be an older one.
  const int64_t at_once = spec().checkpoint().keep() + (Validates(spec()) ? 2 : 1);
  const int64_t interval = spec().checkpoint().every_steps();
  const int64_t coming = spec().checkpoint().has_per_epoch()
                             ? at_once
                             : 1 + (interval > 0 ? (total - 1) / interval - step() / interval : 0);
  const double needed =
      model + one * static_cast<double>(std::min(coming, at_once - std::ssize(ledger_.steps())));
  if (free < needed) {
    Warn(context,
         fmt::format("{} has {} free, but the checkpoints and the model may take {}; make room, or "
                     "lower checkpoint.keep",
                     folder().root.string(), FormatBytes(free), FormatBytes(needed)),
         v1::WARNING_KIND_LOW_SPACE);
  }
  return OkStatus();
}

// Checkpoints.

void Job::StartSnapshot(Context& context) {
  const v1::TaskId task = crew_.next_task();
  std::map<WorkerId, std::string> writers;
  for (const Crew::Member& member : std::span(members()).first(crew_.generation_size()))
    writers[member.id] = member.name;
  draft_.emplace(task, folder().staging(task.generation(), task.sequence()), spec(),
                 training_->state(), std::move(writers));
  draft_->answers_command = pending().checkpoint();
  v1::Plan plan;
  plan.mutable_snapshot()->set_staging(draft_->staging());
  // With no step to follow, a copy would only cost memory.
  plan.mutable_snapshot()->set_background(!Halting() && !training_->complete());
  crew_.Start(context, std::move(plan));
}

void Job::AdvanceDraft(Context& context) {
  if (!draft_) return;
  if (draft_->stage == Draft::Stage::kSnapshot && !crew_.busy()) return AbandonDraft(context);
  if (draft_->stage != Draft::Stage::kWriting || !draft_->writers().empty()) return;
  StatusOr<v1::Manifest> manifest = draft_->Finish();
  if (!manifest.ok()) return OnCheckpointEnded(context, manifest.status());
  draft_->stage = Draft::Stage::kCommitting;
  context.effects.emplace_back(Commit{view().id(), draft_->staging(),
                                      folder().checkpoint(draft_->state().step()),
                                      *std::move(manifest)});
}

void Job::AbandonDraft(Context& context) {
  if (!draft_ || draft_->stage == Draft::Stage::kCommitting) return;
  context.effects.emplace_back(Retire{draft_->staging(), folder().trash()});
  draft_.reset();
}

void Job::OnCommitted(Context& context, const Status& status) {
  if (disk_work_ == DiskWork::kExport) {
    disk_work_ = DiskWork::kNone;
    OnExportEnded(context, status);
  } else {
    OnCheckpointEnded(context, status);
  }
  Advance(context);
}

void Job::OnCheckpointEnded(Context& context, const Status& status) {
  const Draft draft = *std::move(draft_);
  draft_.reset();
  const int64_t saved = draft.state().step();
  if (draft.answers_command) job().mutable_pending()->clear_checkpoint();
  if (status.ok()) {
    for (const int64_t expired : ledger_.Add(draft.state(), spec().checkpoint().keep(),
                                             bookmark_.state().trouble().first_step()))
      context.effects.emplace_back(Retire{folder().checkpoint(expired), folder().trash()});
    ListCheckpoints();
    if (saved == step() || crew_.holds_state()) record_.mutable_setbacks()->clear_divergences();
    v1::Event event;
    event.mutable_checkpoint()->set_step(saved);
    Note(context, std::move(event));
    return Save(context);
  }
  failed_step_ = saved;
  // What was written would fill the disk for the next try too.
  context.effects.emplace_back(Retire{draft.staging(), folder().trash()});
  Warn(context, fmt::format("the checkpoint at step {} failed: {}", saved, Message(status)),
       v1::WARNING_KIND_CHECKPOINT_FAILED);
  const bool drops_command = saved == step() && (pending().pause() || pending().has_spec());
  if (drops_command) {
    Warn(context,
         fmt::format("the job goes on as it was, since {} without a checkpoint would lose steps",
                     pending().pause() ? "pausing" : "changing its settings"),
         v1::WARNING_KIND_COMMAND_FAILED);
    job().mutable_pending()->clear_pause();
    job().mutable_pending()->clear_spec();
  }
  // Otherwise nothing here is worth a synced write, on a disk that may be full.
  if (drops_command || draft.answers_command) Save(context);
}

// The model.

void Job::StartExport(Context& context, bool final) {
  const v1::TaskId task = crew_.next_task();
  export_is_final_ = final;
  export_staging_ = folder().staging(task.generation(), task.sequence());
  v1::Plan plan;
  plan.mutable_export_()->set_staging(export_staging_);
  const std::vector<std::string> average = CheckpointsToAverage();
  plan.mutable_export_()->mutable_average()->Assign(average.begin(), average.end());
  if (const int wanted = spec().checkpoint().average_last();
      final && export_retries_ == 0 && wanted > std::max(1, plan.export_().average_size())) {
    Warn(context,
         fmt::format(
             "checkpoint.average_last is {}, but the model is {}; lower checkpoint.every_steps",
             wanted,
             average.empty() ? "the last weights alone"
                             : fmt::format("the mean of the {} that there are", average.size())));
  }
  if (IsSplit(spec()) && average.empty()) {
    if (saved_step() != step()) {
      OnExportEnded(
          context,
          absl::ResourceExhaustedError(
              "a model that is split is exported from a checkpoint, and none could be written"));
      return Proceed(context);
    }
    if (step() > 0) plan.mutable_export_()->add_average(folder().checkpoint(step()));
  }
  crew_.Start(context, std::move(plan));
}

void Job::OnExportEnded(Context& context, const Status& status) {
  if (pending().export_()) job().mutable_pending()->clear_export_();
  if (status.ok()) {
    if (export_is_final_) WarnOfDrillsLeft(context);
    v1::Event event;
    event.mutable_export_()->set_step(step());
    Note(context, std::move(event));
    return export_is_final_ ? End(context, v1::JOB_STATE_SUCCEEDED) : Save(context);
  }
  context.effects.emplace_back(Retire{export_staging_, folder().trash()});
  const Status error = Annotate(status, "cannot export the model");
  if (!export_is_final_) {
    Warn(context, Message(error), v1::WARNING_KIND_EXPORT_FAILED);
    return Save(context);
  }
  if (!absl::IsResourceExhausted(status) || step() == saved_step() ||
      ++export_retries_ > kMostExportRetries)
    return End(context, v1::JOB_STATE_FAILED, error);
  Warn(context,
       fmt::format("{}; the job keeps trying for {}, since its last steps are in no checkpoint",
                   Message(error),
                   FormatSeconds(absl::ToDoubleSeconds(
                       kExportRetryInterval * (kMostExportRetries + 1 - export_retries_)))),
       v1::WARNING_KIND_EXPORT_FAILED);
  export_delay_ = kExportRetryInterval;
  failed_step_ = 0;
}

}  // namespace halfstep::coordinator
