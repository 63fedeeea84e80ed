// A Job's folder and its checkpoints.

#include <algorithm>

#include "common/spec/spec.h"
#include "common/text.h"
#include "coordinator/job/job.h"

namespace halfstep::coordinator {

void Job::ReadFolder(Context& context) {
  if (draft_) return;  // It is in the staging area, and may be the checkpoint to go on from.
  disk_work_ = DiskWork::kOpen;
  OpenFolder open{view().id(), folder(), record_.generation() == 0};
  if (record_.setbacks().retiring()) open.last_step = record_.setbacks().rollback_step();
  if (!record_.setbacks().keeps_retired()) open.max_undone = spec().checkpoint().keep();
  open.tentative = record_.setbacks().tentative();
  if (const v1::ModelSpec& model = spec().model();
      model.has_pretrained() && (model.has_lora() || !model.trainable().empty()))
    open.frozen_base = sandbox_.volume / model.pretrained();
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
  contents->has_model ? record_.set_exported_loss(record_.exported_loss())
                      : record_.clear_exported_loss();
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

Status Job::CheckSpace(Context& context, const worker::v1::Formed& formed) {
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
  const worker::v1::TaskId task = crew_.next_task();
  std::map<WorkerId, std::string> writers;
  for (const Crew::Member& member : std::span(members()).first(crew_.generation_size()))
    writers[member.id] = member.name;
  draft_.emplace(task, folder().staging(task.generation(), task.sequence()), spec(),
                 training_->state(), std::move(writers));
  draft_->answers_command = pending().checkpoint();
  draft_->sets_aside = record_.doubts_weights();
  worker::v1::Plan plan;
  plan.mutable_snapshot()->set_staging(draft_->staging());
  // With no step to overlap, a copy would only cost memory.
  plan.mutable_snapshot()->set_background(!Halting() && !training_->complete() &&
                                          !training_->step_must_be_kept());
  crew_.Start(context, std::move(plan));
}

void Job::AdvanceDraft(Context& context) {
  if (!draft_) return;
  if (draft_->stage == PendingCheckpoint::Stage::kSnapshot && !crew_.busy())
    return AbandonDraft(context);
  if (draft_->stage != PendingCheckpoint::Stage::kWriting || !draft_->writers().empty()) return;
  StatusOr<store::v1::Manifest> manifest = draft_->Finish();
  if (!manifest.ok()) return OnCheckpointEnded(context, manifest.status());
  draft_->stage = PendingCheckpoint::Stage::kCommitting;
  const int64_t saved = draft_->state().step();
  context.effects.emplace_back(
      Commit{view().id(), draft_->staging(),
             draft_->sets_aside ? folder().undone(saved) : folder().checkpoint(saved),
             *std::move(manifest), draft_->sets_aside});
}

void Job::AbandonDraft(Context& context) {
  if (!draft_ || draft_->stage == PendingCheckpoint::Stage::kCommitting) return;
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
  const PendingCheckpoint draft = *std::move(draft_);
  draft_.reset();
  const int64_t saved = draft.state().step();
  if (draft.answers_command) job().mutable_pending()->clear_checkpoint();
  if (!status.ok()) return OnCheckpointFailed(context, draft, status);
  if (std::exchange(awaits_disk_, false)) ExplainWait("");
  if (draft.sets_aside) {
    Warn(context,
         fmt::format("the weights of step {} look broken, so no resume will start from them; they "
                     "are in {}",
                     saved, folder().undone(saved).string()));
    return ForgetReplicas(context);
  }
  ledger_.Add(draft.state());
  // Its weights may be those that ruined the run, so older ones stay until a step has been taken
  // from them. A job that fails keeps all that it has.
  owes_expiry_ = true;
  const bool stops_soundly =
      (Halting() && !record_.has_ending()) || (training_ && training_->complete());
  if (record_.ending().state() != v1::JOB_STATE_FAILED && (saved < step() || stops_soundly))
    ExpireCheckpoints(context);
  ListCheckpoints();
  if (saved == step() || crew_.holds_state()) record_.mutable_setbacks()->clear_divergences();
  v1::Event event;
  event.mutable_checkpoint()->set_step(saved);
  Note(context, std::move(event));
  Save(context);
}

void Job::ExpireCheckpoints(Context& context) {
  if (!training_) return;
  owes_expiry_ = false;
  for (const int64_t expired : ledger_.Expire(spec().checkpoint().keep(), CheckpointsToAverage(),
                                              progress_record_.state().trouble().first_step()))
    context.effects.emplace_back(Retire{folder().checkpoint(expired), folder().trash()});
  ListCheckpoints();
}

void Job::AwaitDisk(Context& context, const std::string& why, v1::WarningKind kind) {
  save_delay_ = kSaveRetryInterval;
  failed_step_ = 0;
  if (std::exchange(awaits_disk_, true)) return;
  const std::string message = fmt::format(
      "{}; the steps after {} are saved nowhere, so the job keeps trying until you make room or "
      "mend that; a second Ctrl-C or `halfstep cancel --now` gives them up",
      why, saved_step());
  Warn(context, message, kind);
  ExplainWait(Abridge(Printable(message), 1500));
}

void Job::OnCheckpointFailed(Context& context, const PendingCheckpoint& draft,
                             const Status& status) {
  const int64_t saved = draft.state().step();
  // What was written would fill the disk for the next try too.
  context.effects.emplace_back(Retire{draft.staging(), folder().trash()});
  const std::string why =
      fmt::format("the checkpoint at step {} failed: {}", saved, Message(status));
  const bool lets_go = view().cancelling() || record_.has_ending() || !crew_.stayers_hold_state();
  if (lets_go && saved == step() && crew_.holds_state() && !absl::IsAborted(status))
    return AwaitDisk(context, why, v1::WARNING_KIND_CHECKPOINT_FAILED);
  failed_step_ = saved;
  if (!awaits_disk_) Warn(context, why, v1::WARNING_KIND_CHECKPOINT_FAILED);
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

}  // namespace halfstep::coordinator
