// What a Job does next.

#include <algorithm>

#include "common/spec/changes.h"
#include "common/spec/protocol.h"
#include "coordinator/job/job.h"

namespace halfstep::coordinator {

void Job::Advance(Context& context) {
  AdvanceDraft(context);
  if (!stopped() && !crew_.busy() && disk_work_ == DiskWork::kNone) Proceed(context);
  crew_.FlushDecision(context);
}

void Job::Proceed(Context& context) {
  if (awaits_workers()) return SetState(context, v1::JOB_STATE_QUEUED);
  if (training_ && training_->rollback_owed()) {
    // Where it goes back to must not depend on the speed of the disk.
    if (draft_) return;
    RollBack(context);
  }
  if (pending().checkpoint() && !draft_ && !OwesSnapshot()) {
    job().mutable_pending()->clear_checkpoint();
    Save(context);
  }
  if (Halting()) {
    if (draft_) return;
    if (!OwesFiles()) CarryOutCommands(context);
    if (!OwesFiles() && Rearranging()) ForgetReplicas(context);
  }
  if (stopped() || ReleaseLeavers(context)) return;
  if (std::ssize(members()) < least_workers()) return Wait(context);
  crew_.changed() ? Regroup(context) : StartNextTask(context);
}

bool Job::Halting() const {
  return record_.has_ending() || view().cancelling() || pending().pause() || pending().has_spec() ||
         Rearranging() ||
         (crew_.holds_state() && std::ranges::all_of(members(), &Crew::Member::leaving));
}

bool Job::Rearranging() const {
  if (!IsSplit(spec()) || !crew_.holds_state()) return false;
  if (!crew_.stayers_hold_state()) return true;
  // More shards are not worth the steps since a checkpoint, if those cannot be saved.
  const int64_t stayers = std::ranges::count(members(), false, &Crew::Member::leaving);
  return spec().workers().shard_optimizer() && stayers >= crew_.seats() + StagesOf(spec()) &&
         failed_step_ <= saved_step() && !(training_ && training_->complete());
}

bool Job::OwesSnapshot() const {
  return crew_.holds_state() && step() > saved_step() && step() != failed_step_;
}

bool Job::OwesFiles() const {
  return OwesSnapshot() || (pending().export_() && (crew_.holds_state() || record_.has_ending()));
}

int64_t Job::least_workers() const {
  const bool only_writes =
      (Halting() || pending().checkpoint() || pending().export_()) && OwesFiles();
  // Fewer workers may have no room for the shards.
  const bool must_load_shards = spec().workers().shard_optimizer() && !crew_.holds_state();
  return only_writes && !must_load_shards ? StagesOf(spec()) : spec().workers().min();
}

int64_t Job::most_workers() const {
  if (record_.has_ending()) return pending().export_() ? least_workers() : 0;
  return view().cancelling() || pending().pause() ? 0 : spec().workers().max();
}

bool Job::CanCompare() const {
  return !crew_.changed() && crew_.generation_size() > members().front().role.parts();
}

void Job::Wait(Context& context) {
  // Workers that hold the state stay, so that nothing is lost while the job waits.
  if (!crew_.holds_state()) ReleaseAll(context);
  source_.reset();
  SetState(context, v1::JOB_STATE_QUEUED);
}

void Job::Regroup(Context& context) {
  SetState(context, v1::JOB_STATE_STARTING);
  if (!source_ && !(training_ && crew_.holds_state())) return ReadFolder(context);
  worker::v1::FormTask form;
  Status status = ResumeTraining(form);
  // Each worker may cost two: one when a peer notices that it is gone, and one when we do.
  if (++generations_without_a_step_ > 10 + 2 * int64_t{record_.size()}) {
    status.Update(absl::AbortedError(
        "its workers keep dying or losing each other before they finish a step; see the history's "
        "warnings and the workers' logs"));
  }
  if (!status.ok()) {
    End(context, v1::JOB_STATE_FAILED, status);
    return Proceed(context);
  }
  source_.reset();
  record_.set_generation(record_.generation() + 1);
  const worker::v1::TaskId task = crew_.FirstTaskOf(record_.generation());
  if (!crew_.holds_state()) {
    progress_record_.clear_update();
    progress_record_.clear_digest();
    progress_record_.clear_events();
    *progress_record_.mutable_update()->mutable_task() = task;
    failed_step_ = 0;
  }
  Mark(context, task);
  Save(context);
  *form.mutable_spec() = spec();
  form.set_model_rules(training_->state().model_rules());
  sandbox_.CopyTo(form);
  crew_.Form(context, record_.generation(), std::move(form));
  ListMembers();
}

Status Job::ResumeTraining(worker::v1::FormTask& form) {
  store::v1::Setbacks& setbacks = *record_.mutable_setbacks();
  if (crew_.holds_state()) {
    if (!training_)
      training_ = std::make_unique<Training>(spec(), setbacks, progress_record_.state());
    return OkStatus();
  }
  HS_ASSIGN_OR_RETURN(const std::optional<store::v1::Manifest> newest, StatusOr(*source_));
  training_.reset();
  if (newest) {
    HS_ASSIGN_OR_RETURN(*job().mutable_spec(),
                        CarryOn(newest->spec(), spec(), newest->state().step()));
    form.set_checkpoint(folder().checkpoint(newest->state().step()));
  } else if (record_.has_ending()) {
    return absl::NotFoundError("it has no checkpoint to export");
  } else if (const bool meant = setbacks.tentative() ||
                                (setbacks.has_earliest_step() && setbacks.earliest_step() == 0);
             record_.has_exported_loss() && !meant) {
    return Invalid(
        "{} has no checkpoint to go on from, and to train from the start would replace the model "
        "there; put the checkpoints back, or start again with --from-step 0",
        folder().root.string());
  }
  if (record_.ending().state() == v1::JOB_STATE_SUCCEEDED &&
      newest->state().step() < view().progress().step())
    return absl::NotFoundError(
        "its last checkpoint cannot be read, and an export of an earlier one would undo steps");
  training_ = std::make_unique<Training>(spec(), setbacks, newest ? &*newest : nullptr,
                                         view().progress().attempt());
  if (const store::v1::TrainingState* best = ledger_.lowest_loss(); newest && best != nullptr)
    training_->InheritBest(*newest, *best);
  return OkStatus();
}

void Job::StartNextTask(Context& context) {
  const bool trains = !Halting() && crew_.generation_size() >= spec().workers().min();
  worker::v1::Plan plan;
  if (trains && training_->validation_owed()) return StartValidation(context, {});
  if (trains && training_->sample_owed()) {
    *plan.mutable_sample() = training_->NextSample();
    return crew_.Start(context, std::move(plan));
  }
  const int64_t last_try =
      std::max({saved_step(), failed_step_, draft_ ? draft_->state().step() : 0});
  const bool asked = Halting() || (pending().checkpoint() && !(draft_ && draft_->answers_command));
  // No worker has all of a model that is split, so it is exported from a checkpoint.
  const bool feeds_export = IsSplit(spec()) && (pending().export_() || training_->complete());
  const bool snapshots =
      OwesSnapshot() && (asked || feeds_export || training_->checkpoint_due(last_try));
  const bool finishes = trains && training_->complete();
  const bool exports = finishes || pending().export_();
  if (exports && !snapshots && !draft_ && ModelIsOnlyCopyOfBest())
    return KeepModel(context, finishes);
  // Before the last checkpoint, which might otherwise take the place of a sound one.
  if (exports && !ExportsBest() && !(passed_check_ && passed_check_->step == step()))
    return StartWeightCheck(context);
  if (snapshots || exports) {
    // One at a time, which bounds the memory and the space.
    if (draft_ || save_delay_ > absl::ZeroDuration()) return;
    if (snapshots) return StartSnapshot(context);
    const std::vector<int64_t> sources = SourcesOfExport();
    if (finishes && sources.size() > 1 && training_->averaged_validation_owed())
      return StartValidation(context, sources);
    return StartExport(context, finishes);
  }
  // A lost worker would take its share of the draft with it, and the step could not be had again.
  if (!trains || (draft_ && training_->step_must_be_kept())) return;
  if (ComparisonDue() && CanCompare()) return StartComparison(context);
  *plan.mutable_train() = training_->NextAttempt();
  crew_.Start(context, std::move(plan));
}

bool Job::ComparisonDue() const {
  const int64_t interval = !ChecksEveryUpdate(spec()) ? spec().workers().compare_every_steps()
                           : view().progress().has_trained_parameters() ? kFrozenCompareSteps
                                                                        : 0;
  return suspects_replicas_ ||
         (interval > 0 && step() % interval == 0 && !progress_record_.has_digest());
}

void Job::StartValidation(Context& context, const std::vector<int64_t>& average) {
  worker::v1::EvaluateTask task = training_->NextValidation();
  task.set_hypotheses(folder().hypotheses(step(), !average.empty()));
  for (const int64_t saved : average) task.add_average(folder().checkpoint(saved));
  StartEvaluation(context, std::move(task));
}

void Job::StartEvaluation(Context& context, worker::v1::EvaluateTask task) {
  if (evaluation_limit_) {
    task.set_micro_size(std::min(task.micro_size(), *evaluation_limit_));
    task.set_beam_batch_limit(*evaluation_limit_);
  }
  worker::v1::Plan plan;
  *plan.mutable_evaluate() = std::move(task);
  crew_.Start(context, std::move(plan));
}

void Job::StartComparison(Context& context) {
  worker::v1::Plan plan;
  plan.mutable_compare();
  crew_.Start(context, std::move(plan));
}

}  // namespace halfstep::coordinator
