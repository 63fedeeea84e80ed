#include "coordinator/job/planner.h"

#include <optional>

namespace halfstep::coordinator {
namespace {

using enum Action;

bool IsSplitState(const JobFacts& facts) { return facts.stages > 1 || facts.sharded; }

// A state that is split gets to other workers only through a checkpoint.
bool MustRedistribute(const JobFacts& facts) {
  if (!IsSplitState(facts) || !facts.holds_state) return false;
  if (!facts.stayers_hold_state) return true;
  // Other shards are not worth the steps since a checkpoint, if those cannot be saved.
  return facts.could_recut_shards && facts.failed_step <= facts.saved_step && !facts.complete;
}

bool MayTrain(const JobFacts& facts) {
  return !IsHalting(facts) && facts.ranks >= facts.min_workers;
}
bool CanCompare(const JobFacts& facts) { return !facts.generation_stale && facts.has_copies; }

// What needs no worker: a rollback, and the commands whose files are written.
std::optional<NextAction> PlanCommands(const JobFacts& facts) {
  constexpr NextAction kAwaitCheckpoint{kWait, "writing a checkpoint"};
  // Where a rollback goes must not depend on the speed of the disk.
  if (facts.rollback_owed)
    return facts.checkpoint_under_way ? kAwaitCheckpoint : NextAction{kRollBack, "rolling back"};
  if (facts.checkpoint_pending && !facts.checkpoint_under_way && !OwesSnapshot(facts))
    return NextAction{kConfirmCheckpoint, "its steps are in a checkpoint"};
  if (!IsHalting(facts)) return std::nullopt;
  if (facts.checkpoint_under_way) return kAwaitCheckpoint;
  if (OwesFiles(facts)) return std::nullopt;
  if (facts.settings_pending) return NextAction{kApplySettings, "changing its settings"};
  if (facts.ending || facts.cancel_pending || facts.pause_pending)
    return NextAction{kStop, "stopping"};
  if (facts.suspended) return NextAction{kWait, "waiting for the coordinator to restart"};
  if (MustRedistribute(facts))
    return NextAction{kRedistribute, "moving its state to other workers"};
  return std::nullopt;
}

// What must happen to the set of workers before any other task.
std::optional<NextAction> PlanMembership(const JobFacts& facts) {
  if (facts.leaver_without_weights || (facts.leaver_with_weights && HoldersMayLeave(facts))) {
    // A corrupt replica would take the evidence with it, and leave its gradients.
    if (facts.stayers_hold_state && CanCompare(facts) && !facts.has_digest)
      return NextAction{kCompareReplicas, "comparing replicas before a worker leaves"};
    return NextAction{kReleaseLeavers, "releasing workers"};
  }
  if (facts.members < WorkersNeeded(facts)) return NextAction{kAwaitWorkers, "waiting for workers"};
  if (!facts.generation_stale) return std::nullopt;
  if (facts.workers_settling) return NextAction{kAwaitSettling, "workers are coming or going"};
  if (facts.needs_restore_point) return NextAction{kReadFolder, "looking for a checkpoint"};
  return NextAction{kFormGeneration, facts.holds_state ? "connecting its workers"
                                                       : "loading the model and the data"};
}

// The checkpoint or the export that is due, with what must come before it.
std::optional<NextAction> PlanFiles(const JobFacts& facts) {
  const bool asked =
      IsHalting(facts) || (facts.checkpoint_pending && !facts.checkpoint_answers_command);
  // No worker has all of a model that is split, so it is exported from a checkpoint.
  const bool feeds_export = IsSplitState(facts) && (facts.export_pending || facts.complete);
  const bool snapshots = OwesSnapshot(facts) && (asked || feeds_export || facts.checkpoint_due);
  const bool exports = IsFinishing(facts) || facts.export_pending;
  if (exports && !snapshots && !facts.checkpoint_under_way && facts.model_is_only_best)
    return NextAction{kKeepModel, "keeping the model that it has"};
  // Before the last checkpoint, which might otherwise take the place of a sound one.
  if (exports && facts.weights_need_check)
    return NextAction{kCheckWeights, "checking its weights before the export"};
  if (!snapshots && !exports) return std::nullopt;
  if (facts.checkpoint_under_way) return NextAction{kWait, "writing a checkpoint"};
  if (facts.backing_off) return NextAction{kWait, "waiting to try saving again"};
  if (snapshots) return NextAction{kSnapshot, "writing a checkpoint"};
  if (IsFinishing(facts) && facts.average_needs_score)
    return NextAction{kValidateAverage, "validating the mean of its last checkpoints"};
  return NextAction{kExport, "exporting the model"};
}

NextAction PlanTask(const JobFacts& facts) {
  const bool trains = MayTrain(facts);
  if (trains && facts.validation_owed) return {kValidate, "validating"};
  if (trains && facts.sample_owed) return {kSample, "generating samples"};
  if (const std::optional<NextAction> next = PlanFiles(facts)) return *next;
  if (!trains) return {kWait, "waiting for workers"};
  // A lost worker would take its shard with it, and the step could not be had again.
  if (facts.checkpoint_under_way && facts.step_must_be_kept) return {kWait, "writing a checkpoint"};
  if (facts.comparison_due && CanCompare(facts)) return {kCompareReplicas, "comparing replicas"};
  return {kTrain, "training"};
}

}  // namespace

NextAction PlanNext(const JobFacts& facts) {
  if (facts.stopped || facts.task_running || facts.disk_busy) return {};
  if (facts.awaiting_rejoin) return {kAwaitRejoin, "waiting for its workers to come back"};
  if (const std::optional<NextAction> next = PlanCommands(facts)) return *next;
  if (const std::optional<NextAction> next = PlanMembership(facts)) return *next;
  return PlanTask(facts);
}

bool IsHalting(const JobFacts& facts) {
  return facts.ending || facts.cancel_pending || facts.pause_pending || facts.settings_pending ||
         facts.suspended || MustRedistribute(facts) || (facts.holds_state && facts.all_leaving);
}

bool IsFinishing(const JobFacts& facts) { return MayTrain(facts) && facts.complete; }

bool IsLastChance(const JobFacts& facts) { return facts.holds_state && !facts.stayers_hold_state; }

bool OwesSnapshot(const JobFacts& facts) {
  return facts.holds_state && facts.step > facts.saved_step && facts.step != facts.failed_step;
}

bool OwesFiles(const JobFacts& facts) {
  return OwesSnapshot(facts) || (facts.export_pending && (facts.holds_state || facts.ending));
}

int WorkersNeeded(const JobFacts& facts) {
  const bool only_writes =
      (IsHalting(facts) || facts.checkpoint_pending || facts.export_pending) && OwesFiles(facts);
  // Fewer workers may have no room for the shards.
  const bool must_load_shards = facts.sharded && !facts.holds_state;
  return only_writes && !must_load_shards ? facts.stages : facts.min_workers;
}

// The last holders pass the weights on to those who stay, or else to a checkpoint.
bool HoldersMayLeave(const JobFacts& facts) {
  return facts.stayers_hold_state || !facts.holds_state || (facts.all_leaving && !OwesFiles(facts));
}

bool IsSafeToExit(const JobFacts& facts) {
  if (facts.stopped) return true;
  // Workers that have not come back yet may hold any number of steps.
  if (facts.awaiting_rejoin || facts.checkpoint_under_way || facts.disk_busy) return false;
  return !facts.attempt_running && !OwesSnapshot(facts);
}

}  // namespace halfstep::coordinator
