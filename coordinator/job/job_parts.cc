#include "coordinator/job/job_parts.h"

#include <algorithm>
#include <utility>

namespace halfstep::coordinator {
namespace {

void AddWorkerFacts(const JobParts& job, JobFacts& facts) {
  const v1::JobSpec& spec = job.spec();
  const WeightVersion current = job.progress.weights();
  facts.min_workers = spec.workers().min();
  facts.stages = StagesOf(spec);
  facts.sharded = spec.workers().shard_optimizer();
  facts.members = static_cast<int>(job.members().size());
  facts.ranks = job.membership.ranks();
  facts.awaiting_rejoin = job.rejoin.awaiting();
  facts.generation_stale = job.membership.state() == Membership::State::kStale;
  facts.task_running = job.barrier.state() == Barrier::State::kCollecting;
  facts.attempt_running = job.barrier.collects_attempt();
  facts.holds_state = job.holds_state();
  facts.stayers_hold_state = job.membership.HoldsState(current, /*with_leavers=*/false);
  int stayers = 0;
  for (const Member& member : job.members()) {
    stayers += member.leaving ? 0 : 1;
    if (member.leaving && !job.checkpointer.AwaitsWriter(member.id))
      (member.Has(current) ? facts.leaver_with_weights : facts.leaver_without_weights) = true;
  }
  facts.all_leaving = stayers == 0;
  facts.could_recut_shards =
      facts.sharded && facts.holds_state && stayers >= facts.min_workers &&
      job.membership.HeldShards(current) != job.membership.WantedShards(spec);
  facts.workers_settling = job.membership.settling();
  facts.has_copies = facts.ranks > 0 && facts.ranks > job.members().front().parallel.parts();
}

void AddTrainingFacts(const JobParts& job, JobFacts& facts) {
  const TrainingView training = job.training();
  const PendingCheckpoint* pending = job.checkpointer.pending();
  facts.rollback_owed = training.state.trouble().owes_rollback() ||
                        training.state.spikes().episode().owes_rollback() ||
                        training.state.has_last_sound_step();
  facts.validation_owed = ValidationOwed(training);
  facts.sample_owed = SampleOwed(training);
  const int64_t tried_step =
      std::max({facts.saved_step, facts.failed_step, pending != nullptr ? pending->step() : 0});
  const bool precedes_spike =
      job.auditor.suspects_spike() && !training.state.spikes().has_episode();
  facts.checkpoint_due =
      CheckpointDue(training, tried_step) || (precedes_spike && facts.step > tried_step);
  facts.step_must_be_kept = StepMustBeKept(training);
  facts.complete = IsComplete(training);

  facts.weights_need_check = !job.lifecycle.export_step() &&
                             !ExportsBest(training, job.checkpoints) &&
                             !job.exporter.Passed(facts.step);
  facts.average_needs_score =
      SourcesOfExport(training, job.checkpoints).size() > 1 && AveragedValidationOwed(training);
  const int64_t best = training.state.best_step();
  facts.model_is_only_best = OutOfPatience(training) && job.exporter.has_model() && best > 0 &&
                             job.history.exported_step() == best &&
                             !job.checkpoints.steps().contains(best);
}

// A job goes on reading its copies of what was on a remote that is no longer listed.
Sandbox SandboxOf(const store::v1::JobRecord& record, const Sandbox& shared) {
  Sandbox own = shared.For(record.job().owner());
  for (const std::string& remote : record.remotes()) {
    if (std::ranges::count(own.remotes, remote) == 0) own.remotes.push_back(remote);
  }
  return own;
}

}  // namespace

JobParts::JobParts(const store::v1::JobRecord& record, worker::v1::ProgressRecord progress_record,
                   const Sandbox& job_sandbox)
    : id(record.job().id()),
      owner(record.job().owner()),
      has_own_workers(record.job().has_own_workers()),
      has_new_folder(record.has_new_folder()),
      sandbox(SandboxOf(record, job_sandbox)),
      folder{(sandbox.volume / record.job().folder()).lexically_normal()},
      lifecycle(record),
      settings(record),
      engine(record, settings.spec()),
      history(record.job()),
      membership(record),
      barrier(id),
      progress(std::move(progress_record), record.job().submit_time()),
      checkpoints(record),
      restorer(record),
      exporter(record),
      consistency(record),
      time(progress.record().time(), record.job().state() == v1::JOB_STATE_RUNNING) {}

void JobParts::WriteTo(store::v1::JobRecord& record) const {
  settings.WriteTo(record);
  record.mutable_remotes()->Assign(sandbox.remotes.begin(), sandbox.remotes.end());
  WriteAllButSettingsTo(record);
}

void JobParts::WriteAllButSettingsTo(store::v1::JobRecord& record) const {
  lifecycle.WriteTo(record);
  engine.WriteTo(record);
  membership.WriteTo(record);
  checkpoints.WriteTo(record);
  restorer.WriteTo(record);
  exporter.WriteTo(record);
  consistency.WriteTo(record);
  if (record.job().pending().ByteSizeLong() == 0) record.mutable_job()->clear_pending();
  // A second crash must find the workers that the job is still waiting for.
  for (const std::string& name : rejoin.absent()) record.mutable_job()->add_workers(name);
}

Status JobParts::CheckInvariants() const {
  for (const Status& part :
       {lifecycle.CheckInvariants(), membership.CheckInvariants(), barrier.CheckInvariants(),
        progress.CheckInvariants(), checkpointer.CheckInvariants(), checkpoints.CheckInvariants(),
        restorer.CheckInvariants()})
    HS_RETURN_IF_ERROR(part);
  const bool stale = membership.state() == Membership::State::kStale;
  const bool collecting = barrier.state() == Barrier::State::kCollecting;
  if (lifecycle.stopped() &&
      (!members().empty() || collecting || progress.weights() != WeightVersion()))
    return absl::InternalError("a job that has stopped still has workers, a task or weights");
  if (!stale && !progress.active())
    return absl::InternalError("a generation has no training state");
  if (!collecting && (exporter.state() == Exporter::State::kWriting ||
                      checkpointer.state() == Checkpointer::State::kSnapshotting))
    return absl::InternalError("an export or a snapshot has outlived its task");
  return OkStatus();
}

JobFacts JobParts::Facts() const {
  using enum Lifecycle::Command;
  JobFacts facts;
  facts.stopped = lifecycle.stopped();
  facts.ending = lifecycle.ending().has_value();
  facts.cancel_pending = lifecycle.Pending(kCancel);
  facts.pause_pending = lifecycle.Pending(kPause);
  facts.checkpoint_pending = lifecycle.Pending(kCheckpoint);
  facts.export_pending = lifecycle.Pending(kExport);
  facts.settings_pending = settings.state() == Settings::State::kPending;
  facts.suspended = suspended;
  AddWorkerFacts(*this, facts);

  facts.step = step();
  facts.saved_step = checkpoints.saved_step();
  facts.failed_step = checkpointer.FailedStep(IsLastChance(facts));
  facts.checkpoint_under_way = checkpointer.pending() != nullptr;
  facts.checkpoint_answers_command =
      facts.checkpoint_under_way && checkpointer.pending()->answers_command;
  facts.disk_busy = restorer.state() == Restorer::State::kListing ||
                    exporter.state() == Exporter::State::kCommitting;
  facts.backing_off = checkpointer.backing_off();
  facts.needs_restore_point =
      restorer.state() == Restorer::State::kUnread && !(progress.active() && facts.holds_state);
  if (progress.active()) AddTrainingFacts(*this, facts);

  facts.has_digest = progress.record().has_digest();
  facts.comparison_due = consistency.ComparisonDue(spec(), progress.record(),
                                                   history.progress().has_trained_parameters());
  return facts;
}

}  // namespace halfstep::coordinator
