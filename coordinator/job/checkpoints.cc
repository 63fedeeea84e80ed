#include "coordinator/job/checkpoints.h"

#include <algorithm>

#include "common/spec/spec.h"
#include "common/text.h"

namespace halfstep::coordinator {
namespace {

void OnCheckpointFailed(Transaction& tx, const PendingCheckpoint& failed, const Status& status) {
  JobParts& job = tx.job;
  // What was written would fill the disk for the next try too.
  tx.Emit(Retire{failed.staging, job.folder.trash()});
  const std::string why =
      fmt::format("the checkpoint at step {} failed: {}", failed.step(), Message(status));
  const JobFacts facts = job.Facts();
  const bool is_latest = failed.step() == facts.step;
  const bool lets_go =
      facts.cancel_pending || facts.ending || facts.suspended || !facts.stayers_hold_state;
  // A holder that has lost only its stream may be back in a moment.
  const bool may_hold_state = facts.holds_state || facts.awaiting_rejoin;
  if (lets_go && is_latest && may_hold_state && !absl::IsAborted(status))
    return AwaitDisk(tx, why, v1::WARNING_KIND_CHECKPOINT_FAILED);
  job.checkpointer.OnFailed(failed.step(), IsLastChance(facts));
  if (!job.checkpointer.awaits_disk()) tx.Warn(why, v1::WARNING_KIND_CHECKPOINT_FAILED);
  const bool drops = is_latest && (facts.pause_pending || facts.settings_pending);
  if (drops) {
    tx.Warn(fmt::format("the job goes on as it was, since {} without a checkpoint would lose steps",
                        facts.pause_pending ? "pausing" : "changing its settings"),
            v1::WARNING_KIND_COMMAND_FAILED);
    job.lifecycle.Clear(Lifecycle::Command::kPause);
    job.settings.DropPending();
  }
}

}  // namespace

Status CheckSpace(Transaction& tx, const worker::v1::Formed& formed) {
  const JobParts& job = tx.job;
  const v1::CheckpointSpec& settings = job.spec().checkpoint();
  const int64_t total = job.training().length.total_steps;
  if (formed.checkpoint_bytes() <= 0 || job.step() >= total) return OkStatus();
  const auto one = static_cast<double>(formed.checkpoint_bytes());
  const double model = 4 * static_cast<double>(formed.parameters());
  const auto free = static_cast<double>(job.restorer.free_bytes());
  if (free < one + model) {
    return Error(StatusCode::kResourceExhausted,
                 "{} has {} free, but one checkpoint takes {} and the model {}; make room there",
                 job.folder.root.string(), FormatBytes(free), FormatBytes(one), FormatBytes(model));
  }
  // One is written before the oldest goes, and the best may be an older one.
  const int64_t at_once = settings.keep() + (Validates(job.spec()) ? 2 : 1);
  const int64_t interval = settings.every_steps();
  const int64_t coming =
      settings.has_per_epoch()
          ? at_once
          : 1 + (interval > 0 ? (total - 1) / interval - job.step() / interval : 0);
  const double needed = model + one * static_cast<double>(std::min(
                                          coming, at_once - std::ssize(job.checkpoints.steps())));
  if (free < needed) {
    tx.Warn(
        fmt::format("{} has {} free, but the checkpoints and the model may take {}; make room, or "
                    "lower checkpoint.keep",
                    job.folder.root.string(), FormatBytes(free), FormatBytes(needed)),
        v1::WARNING_KIND_LOW_SPACE);
  }
  return OkStatus();
}

void StartSnapshot(Transaction& tx, const JobFacts& facts) {
  JobParts& job = tx.job;
  const worker::v1::TaskId task = job.barrier.NextTask();
  PendingCheckpoint checkpoint{.task = task,
                               .staging = job.folder.staging(task.generation(), task.sequence()),
                               .answers_command = facts.checkpoint_pending,
                               .sets_aside = job.lifecycle.doubts_weights()};
  *checkpoint.manifest.mutable_spec() = job.spec();
  *checkpoint.manifest.mutable_state() = job.training().state;
  if (const v1::Progress& shown = job.history.progress(); shown.has_validation())
    *checkpoint.manifest.mutable_validation() = shown.validation();
  if (job.members().front().engine == kTransformersEngine)
    checkpoint.manifest.set_engine(kTransformersEngine);
  for (const Member& member : job.ranks()) checkpoint.writers[member.id] = member.name;
  worker::v1::Plan plan;
  plan.mutable_snapshot()->set_staging(checkpoint.staging);
  // With no step to overlap, a copy would only cost memory.
  plan.mutable_snapshot()->set_background(!IsHalting(facts) && !facts.complete &&
                                          !facts.step_must_be_kept);
  job.checkpointer.Begin(std::move(checkpoint));
  tx.StartTask(std::move(plan));
}

void AdvanceCheckpoint(Transaction& tx) {
  JobParts& job = tx.job;
  const Checkpointer::State state = job.checkpointer.state();
  if (state == Checkpointer::State::kSnapshotting &&
      job.barrier.state() != Barrier::State::kCollecting)
    return AbandonCheckpoint(tx);
  if (state != Checkpointer::State::kWriting || !job.checkpointer.pending()->writers.empty())
    return;
  StatusOr<store::v1::Manifest> manifest = job.checkpointer.BeginCommit();
  if (!manifest.ok()) return OnCheckpointEnded(tx, manifest.status());
  const PendingCheckpoint& pending = *job.checkpointer.pending();
  tx.Emit(Commit{job.id, pending.staging,
                 pending.sets_aside ? job.folder.undone(pending.step())
                                    : job.folder.checkpoint(pending.step()),
                 *std::move(manifest), pending.sets_aside});
}

void AbandonCheckpoint(Transaction& tx) {
  const Checkpointer::State state = tx.job.checkpointer.state();
  if (state == Checkpointer::State::kIdle || state == Checkpointer::State::kCommitting) return;
  tx.Emit(Retire{tx.job.checkpointer.Finish().staging, tx.job.folder.trash()});
}

void OnCheckpointEnded(Transaction& tx, const Status& status) {
  JobParts& job = tx.job;
  const PendingCheckpoint ended = job.checkpointer.Finish();
  const int64_t saved = ended.step();
  if (ended.answers_command) job.lifecycle.Clear(Lifecycle::Command::kCheckpoint);
  if (!status.ok()) return OnCheckpointFailed(tx, ended, status);
  if (job.checkpointer.OnDiskRecovered()) job.lifecycle.Explain("");
  if (ended.sets_aside) {
    tx.Warn(fmt::format(
        "the weights of step {} look broken, so no resume will start from them; they are in {}",
        saved, job.folder.undone(saved).string()));
    return tx.ForgetReplicas();
  }
  job.checkpoints.Add(ended.manifest.state());
  // Its weights may be those that ruined the run, so older checkpoints stay until a step has been
  // taken from them. A job that fails keeps all that it has.
  const JobFacts facts = job.Facts();
  const bool fails = facts.ending && job.lifecycle.ending()->event.state() == v1::JOB_STATE_FAILED;
  const bool stops_soundly = (IsHalting(facts) && !facts.ending) || facts.complete;
  if (!fails && (saved < facts.step || stops_soundly)) ExpireCheckpoints(tx);
  job.checkpoints.Publish();
  if (saved == facts.step || facts.holds_state) job.consistency.ForgiveDivergences();
  v1::Event event;
  event.mutable_checkpoint()->set_step(saved);
  tx.Note(std::move(event));
}

void ExpireCheckpoints(Transaction& tx) {
  JobParts& job = tx.job;
  if (!job.progress.active()) return;
  std::vector<int64_t> needed = CheckpointsToAverage(job.training(), job.checkpoints);
  needed.push_back(CheckpointBeforeSpike(job.training().state, job.checkpoints.steps()));
  for (const int64_t expired :
       job.checkpoints.Expire(job.spec().checkpoint().keep(), needed,
                              job.progress.record().state().trouble().first_step()))
    tx.Emit(Retire{job.folder.checkpoint(expired), job.folder.trash()});
  job.checkpoints.Publish();
}

void AwaitDisk(Transaction& tx, const std::string& why, v1::WarningKind kind) {
  if (!tx.job.checkpointer.AwaitDisk()) return;
  const std::string message = fmt::format(
      "{}; the steps after {} are saved nowhere, so the job keeps trying until you make room or "
      "mend that; a second Ctrl-C or `halfstep cancel --now` gives them up",
      why, tx.job.checkpoints.saved_step());
  tx.Warn(message, kind);
  tx.job.lifecycle.Explain(ReasonText(message));
}

}  // namespace halfstep::coordinator
