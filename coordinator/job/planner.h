// What a job does next. The planner keeps nothing: it works the answer out from the job's facts
// after every event. A task that is cut short is therefore simply still owed.
#pragma once

#include <cstdint>
#include <string_view>

namespace halfstep::coordinator {

// All that a job's next action depends on. The defaults describe a job in the middle of training,
// on one worker, with nothing due.
struct JobFacts {
  // Commands and the end.
  bool stopped = false;  // The job is paused or has ended.
  bool ending = false;   // Its end is decided, and it has only its last files to write.
  bool cancel_pending = false;
  bool pause_pending = false;
  bool checkpoint_pending = false;
  bool export_pending = false;
  bool settings_pending = false;
  bool suspended = false;  // The coordinator is shutting down.

  // Workers.
  int min_workers = 1;   // As workers.min.
  int stages = 1;        // As workers.pipeline_stages.
  bool sharded = false;  // As workers.shard_optimizer.
  int members = 1;
  int ranks = 1;
  bool awaiting_rejoin = false;
  bool generation_stale = false;
  bool task_running = false;
  bool attempt_running = false;    // That task is an attempt at a step.
  bool holds_state = true;         // Members have every part of the current state.
  bool stayers_hold_state = true;  // So do those that are not leaving.
  bool all_leaving = false;
  // Another number of shards would suit its workers: more have joined, or some copies are lost.
  bool could_recut_shards = false;
  bool workers_settling = false;  // Many are coming or going at once.
  // A member that is leaving, and is not writing a shard, has the current weights; or lacks them.
  bool leaver_with_weights = false;
  bool leaver_without_weights = false;

  // Files.
  int64_t step = 0;
  int64_t saved_step = 0;   // Of the newest checkpoint.
  int64_t failed_step = 0;  // Of the last checkpoint that could not be written.
  bool checkpoint_under_way = false;
  bool checkpoint_answers_command = false;  // The one under way began after the pending command.
  bool disk_busy = false;                   // The folder is being read, or an export committed.
  bool backing_off = false;                 // The next try at saving must wait.
  bool needs_restore_point =
      false;  // A new generation would have to load, and it is not known what.

  // Training.
  bool rollback_owed = false;
  bool validation_owed = false;
  bool sample_owed = false;
  bool checkpoint_due = false;
  bool step_must_be_kept = false;  // No later checkpoint can stand in for this step's.
  bool complete = false;

  // The export.
  bool weights_need_check = false;   // An export would be of weights that have not been scored.
  bool average_needs_score = false;  // It would be of a mean of checkpoints that is not validated.
  bool model_is_only_best = false;   // The best weights are in the model, and in no checkpoint.

  // Replicas.
  bool has_copies = false;  // Some part of the state is with more than one rank.
  bool has_digest = false;  // The current weights have been compared.
  bool comparison_due = false;
};

// What a job can do next.
enum class Action : uint8_t {
  kWait,               // Do nothing until the next event.
  kAwaitRejoin,        // Queue, and keep all members.
  kAwaitWorkers,       // Queue, and keep the members only if they hold the state.
  kAwaitSettling,      // Form no generation yet.
  kRollBack,           // Give up the replicas, as the fault policy has decided.
  kConfirmCheckpoint,  // End a pending checkpoint command that needs no further checkpoint.
  kApplySettings,
  kStop,            // Enter the state that a command or the job's end asks for.
  kRedistribute,    // Give up a split state, which is saved, to load it in another layout.
  kReleaseLeavers,  // Release the members that are leaving and may go.
  kReadFolder,      // Look for the checkpoint to go on from.
  kFormGeneration,
  kCompareReplicas,
  kValidate,
  kValidateAverage,
  kSample,
  kCheckWeights,
  kSnapshot,
  kExport,
  kKeepModel,  // Do without an export, which could only make the model worse.
  kTrain,
};

// An action with the reason for it, in the words that `halfstep status` shows.
struct NextAction {
  Action action = Action::kWait;
  std::string_view reason;
};

// The one thing to do next.
NextAction PlanNext(const JobFacts& facts);

// Whether the job trains no more until a command is carried out, or its last workers have gone.
bool IsHalting(const JobFacts& facts);
// Whether an export would be the one that ends the job.
bool IsFinishing(const JobFacts& facts);
// Whether the job holds its state only with the help of workers that are leaving.
bool IsLastChance(const JobFacts& facts);
// Whether workers hold steps that are in no checkpoint, and no try to save them has just failed.
bool OwesSnapshot(const JobFacts& facts);
// Whether a checkpoint or an export must be written before the job may let go of its workers.
bool OwesFiles(const JobFacts& facts);
// How many workers the job needs for what it has to do next.
int WorkersNeeded(const JobFacts& facts);
// Whether members that are leaving may go even if they have the current weights.
bool HoldersMayLeave(const JobFacts& facts);
// Whether no step would be lost if the coordinator exited now, and the workers never came back.
bool IsSafeToExit(const JobFacts& facts);

}  // namespace halfstep::coordinator
