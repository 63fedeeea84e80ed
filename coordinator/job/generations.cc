#include "coordinator/job/generations.h"

#include <algorithm>

#include "common/spec/protocol.h"
#include "common/spec/spec.h"
#include "coordinator/job/checkpoints.h"
#include "coordinator/job/ending.h"
#include "coordinator/job/engines.h"
#include "coordinator/job/members.h"
#include "coordinator/training/starting_state.h"

namespace halfstep::coordinator {
namespace {

// Refuses to go on from `point` if that would undo work that the job's model has.
Status CheckRestorePoint(const JobParts& job, const RestorePoint& point) {
  const std::optional<Lifecycle::Ending>& ending = job.lifecycle.ending();
  if (point) {
    if (ending && ending->event.state() == v1::JOB_STATE_SUCCEEDED &&
        point->state().step() < job.history.progress().step())
      return absl::NotFoundError(
          "its last checkpoint cannot be read, and an export of an earlier one would undo steps");
    return OkStatus();
  }
  if (ending) return absl::NotFoundError("it has no checkpoint to export");
  const store::v1::Setbacks& setbacks = job.restorer.setbacks();
  const bool meant =
      setbacks.tentative() || (setbacks.has_earliest_step() && setbacks.earliest_step() == 0);
  if (!job.exporter.has_model() || meant) return OkStatus();
  return Invalid(
      "{} has no checkpoint to go on from, and to train from the start would replace the model "
      "there; put the checkpoints back, or start again with --from-step 0",
      job.folder.root.string());
}

// Gives the job a training state, and says in `form` which checkpoint has the weights for it.
Status ActivateTraining(JobParts& job, worker::v1::FormTask& form) {
  if (job.holds_state()) {
    job.progress.Continue(job.spec());
    return OkStatus();
  }
  HS_ASSIGN_OR_RETURN(const RestorePoint point, StatusOr(job.restorer.point()));
  job.progress.Deactivate();
  if (point) HS_RETURN_IF_ERROR(job.settings.CarryOnFrom(*point));
  HS_RETURN_IF_ERROR(CheckRestorePoint(job, point));
  if (point) form.set_checkpoint(job.folder.checkpoint(point->state().step()));
  if (point && point->has_validation() && !job.history.progress().has_validation())
    job.history.ShowValidation(point->validation());
  job.progress.Restart(job.spec(),
                       StartingState(job.spec(), job.restorer.setbacks(),
                                     {point ? &*point : nullptr, job.checkpoints.lowest_loss(),
                                      job.history.progress().attempt()}));
  return OkStatus();
}

void SendFormTasks(Transaction& tx, worker::v1::Plan plan) {
  JobParts& job = tx.job;
  tx.FlushDecision();
  const std::map<int, int> sources = job.membership.DealRanks(job.spec(), job.progress.weights());
  const int size = job.membership.ranks();
  plan.mutable_form()->set_size(size);
  plan.set_wants_digest(WantsDigest(plan, size, job.progress.record()));
  job.barrier.Open(tx.now(), plan, size, /*copies_from_peers=*/!sources.empty());
  job.watchdog.OnProgress();
  std::map<std::string_view, int> node_workers;
  for (const Member& member : job.ranks()) ++node_workers[member.node];
  for (const Member& member : job.ranks()) {
    const ParallelRank& place = member.parallel;
    worker::v1::Directive directive;
    *directive.mutable_progress_record() = job.progress.record();
    *directive.mutable_plan() = plan;
    worker::v1::FormTask& own = *directive.mutable_plan()->mutable_form();
    own.set_rank(place.rank());
    own.set_node_workers(node_workers[member.node]);
    for (int peer = 0; place.shards > 1 && peer < place.dp_size; ++peer)
      own.add_shards(job.members()[place.stage * place.dp_size + peer].parallel.shard);
    own.set_keep_replica(job.IsCurrent(member));
    if (const auto source = sources.find(place.part()); source != sources.end())
      own.set_peer_rank(source->second);
    tx.Direct({member.id}, std::move(directive));
  }
  // The others may still be waiting for the generation before, and hold memory for it.
  for (const Member& spare : std::span(job.members()).subspan(size)) tx.SendRelease({spare.id});
}

// What a job checks and tells once for each time that it is submitted or resumed.
Status OnFirstLoad(Transaction& tx, const worker::v1::Formed& formed) {
  constexpr int kMaxNotes = 20;
  JobParts& job = tx.job;
  HS_RETURN_IF_ERROR(CheckSpace(tx, formed));
  job.restorer.SetEarliestStep(job.step());
  if (job.restorer.setbacks().tentative()) job.time.StartOverFrom(job.step());
  for (int i = 0; i < std::min(kMaxNotes, formed.notes_size()); ++i)
    tx.Warn(formed.notes(i), v1::WARNING_KIND_INPUT);
  if (IsComplete(job.training()) && !job.restorer.setbacks().tentative()) {
    tx.Warn(fmt::format(
        "no step was left after step {}, so nothing was trained and the weights are "
        "as they were; raise {}, or to start again use a new folder, or `halfstep run` or "
        "`resume` with --from-step 0",
        job.step(),
        OutOfPatience(job.training()) ? "validate.patience"
        : job.spec().has_epochs()     ? "epochs"
                                      : "steps"));
  }
  if (job.spec().validate().has_patience() && !CanStopEarly(job.training())) {
    tx.Warn(fmt::format(
        "validate.patience is {}, but the job validates too seldom in its {} to stop early; lower "
        "validate.every_steps, or set validate.per_epoch",
        job.spec().validate().patience(), Count(job.training().length.total_steps, "step")));
  }
  return OkStatus();
}

}  // namespace

void ReadFolder(Transaction& tx) {
  JobParts& job = tx.job;
  if (job.checkpointer.pending() != nullptr) return;
  OpenFolder open = job.restorer.BeginListing(job.spec().checkpoint().keep());
  open.job_id = job.id;
  open.folder = job.folder;
  open.first_start = job.membership.generation() == 0;
  open.is_opening = !job.restorer.setbacks().has_earliest_step();
  open.may_be_archived = open.last_step != 0 && (job.checkpoints.saved_step() > 0 ||
                                                 (open.is_opening && !job.has_new_folder));
  v1::JobSpec localized = job.spec();
  open.remote_inputs = LocalizeInputs(localized, job.sandbox.remotes, job.folder.remote_inputs());
  if (const v1::ModelSpec& model = localized.model();
      model.has_pretrained() && (HasAdapters(model) || !model.trainable().empty()))
    open.frozen_base = job.sandbox.volume / model.pretrained();
  tx.Emit(std::move(open));
}

void OnFolderRead(Transaction& tx, StatusOr<FolderContents> contents) {
  JobParts& job = tx.job;
  const store::v1::Setbacks& setbacks = job.restorer.setbacks();
  if (!contents.ok()) {
    job.restorer.OnListingFailed(contents.status());
    // The job must not train while checkpoints from a course that it has left are there.
    if (setbacks.retiring() && job.holds_state()) FailJob(tx, contents.status());
    return;
  }
  job.exporter.OnFolderRead(contents->has_model);
  job.restorer.OnListed(job.checkpoints.Open(std::move(contents->checkpoints)),
                        contents->free_bytes, job.history.progress().attempt());
  // The coordinator before this one may have died between a commit and its line.
  const int64_t newest = job.checkpoints.steps().empty() ? 0 : *job.checkpoints.steps().rbegin();
  if (newest > job.checkpoints.saved_step() && newest <= job.history.progress().step() &&
      setbacks.has_earliest_step()) {
    v1::Event event;
    event.mutable_checkpoint()->set_step(newest);
    tx.Note(std::move(event));
  }
  if (!setbacks.tentative() && (job.restorer.point().ok() || job.holds_state()))
    job.checkpoints.Publish();
  if (job.progress.active() && job.holds_state()) job.restorer.Invalidate();
}

void FormGeneration(Transaction& tx) {
  JobParts& job = tx.job;
  if (!job.holds_state()) {
    const StatusOr<RestorePoint> point = job.restorer.point();
    if (point.ok() && *point && !HasEngineFor(tx, **point)) return;
  }
  worker::v1::Plan plan;
  worker::v1::FormTask& form = *plan.mutable_form();
  Status status = ActivateTraining(job, form);
  if (job.watchdog.CountGeneration(job.membership.peak_size())) {
    status.Update(absl::AbortedError(
        "its workers keep dying or losing each other before they finish a step; see the history's "
        "warnings and the workers' logs"));
  }
  if (!status.ok()) return FailJob(tx, status);
  job.restorer.Invalidate();
  job.membership.BeginGeneration();
  job.auditor.Abandon();
  *plan.mutable_id() = job.barrier.TaskOf(job.membership.generation(), 1);
  if (!job.holds_state()) {
    job.progress.ExpectLoad(plan.id());
    job.checkpointer.ForgetFailedStep();
  }
  tx.MarkProgress(plan.id());
  *form.mutable_spec() = job.spec();
  LocalizeInputs(*form.mutable_spec(), job.sandbox.remotes, job.folder.remote_inputs());
  form.set_model_rules(job.training().state.model_rules());
  job.sandbox.CopyTo(form);
  SendFormTasks(tx, std::move(plan));
}

bool NeedsMoreShards(Transaction& tx, const TaskOutcome& outcome) {
  JobParts& job = tx.job;
  const ParallelRank& layout = job.members().front().parallel;
  int fewest = 0;
  for (const worker::v1::Report& report : outcome.reports)
    fewest = std::max(fewest, std::min(report.fewest_shards(), layout.dp_size));
  if (fewest <= layout.shards) {
    job.membership.RequireShards(fewest);
    return false;
  }
  if (outcome.error.ok() || job.holds_state() || !job.spec().workers().shard_optimizer())
    return false;
  job.membership.RequireShards(fewest);
  tx.Warn(
      "the workers have no room for two copies of every shard, so the loss of one may cost the "
      "steps since a checkpoint; workers.shard_copies=2 would make room with smaller "
      "micro-batches");
  return true;
}

bool CheckLoadedInputs(Transaction& tx, const TaskOutcome& outcome) {
  JobParts& job = tx.job;
  for (int rank = 0; rank < std::ssize(outcome.reports); ++rank) {
    std::vector<std::string> notes;
    const Status status = job.progress.UseInputs(job.spec(), outcome.reports[rank].formed(), notes);
    for (const std::string& note : notes) tx.Warn(note, v1::WARNING_KIND_INPUT);
    const bool is_current = job.IsCurrent(job.members()[rank]);
    // A replica that has only to be saved needs no data.
    if (status.ok() || (is_current && job.lifecycle.ending())) continue;
    const bool is_newcomer = outcome.copies_from_peers && !is_current;
    is_newcomer ? TurnAway(tx, rank, status) : FailJob(tx, status);
    return false;
  }
  return true;
}

void OnFormed(Transaction& tx, const TaskOutcome& outcome) {
  JobParts& job = tx.job;
  const worker::v1::Formed& formed = outcome.reports.front().formed();
  const bool is_first = !job.restorer.setbacks().has_earliest_step() && !job.lifecycle.ending();
  Status status = is_first ? OnFirstLoad(tx, formed) : OkStatus();
  if (status.ok()) status = job.settings.FitToWorkers(outcome.reports);
  if (!status.ok()) return FailJob(tx, status);
  job.exporter.SetGuessingLoss(formed.guessing_loss());
  job.progress.ForgetRanks();
  // Only now is it certain that there is something good to go on from.
  for (const auto& [damaged, why] : job.checkpoints.TakeDamaged()) {
    tx.Warn(fmt::format("set the checkpoint at step {} aside: {}", damaged, Message(why)));
    tx.Emit(Retire{job.folder.checkpoint(damaged), job.folder.damaged(damaged), /*keep=*/true});
  }
  const std::string reason = job.restorer.OnFormed();
  if (const int64_t reached = job.history.progress().step(); reached > job.step()) {
    v1::Event event;
    event.mutable_rollback()->set_step(job.step());
    event.mutable_rollback()->set_from_step(reached);
    if (!reason.empty()) event.mutable_rollback()->set_reason(reason);
    tx.Note(std::move(event));
  } else if (reached < job.step() && job.history.progress().total_steps() > 0) {
    tx.Warn(
        fmt::format("the job goes on from step {}, but the lines after step {} were not on disk "
                    "when the coordinator stopped, or are in another job's history",
                    job.step(), reached));
  }
  job.history.ShowModel(formed, job.training().length.total_steps);
  v1::Event event;
  event.mutable_generation()->set_generation(job.membership.generation());
  event.mutable_generation()->set_step(job.step());
  event.mutable_generation()->set_workers(static_cast<int32_t>(outcome.reports.size()));
  if (job.spec().workers().shard_optimizer()) {
    event.mutable_generation()->set_shards(job.members().front().parallel.shards);
    event.mutable_generation()->set_shard_copies(job.members().front().parallel.fewest_copies());
  }
  tx.Note(std::move(event));
  job.settings.Confirm();
  ConfirmEngine(tx);
  tx.Enter(v1::JOB_STATE_RUNNING);
  if (job.restorer.setbacks().retiring()) ReadFolder(tx);
}

}  // namespace halfstep::coordinator
