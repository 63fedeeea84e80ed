#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/sandbox.h"
#include "coordinator/job/checkpoint_index.h"
#include "coordinator/job/crew.h"
#include "coordinator/job/pending_checkpoint.h"
#include "coordinator/job/progress.h"
#include "coordinator/training/training.h"
#include "halfstep/v1/job_service.pb.h"

namespace halfstep::coordinator {

// How long a job waits for workers that are likely to be on their way: the last holder of its
// weights, whose stream has broken, or the rest once a holder is back. They redial every second.
inline constexpr absl::Duration kRedialGrace = absl::Seconds(2);
// Rollbacks for replicas that differ, with no checkpoint between them.
inline constexpr int kMaxDivergences = 3;
// A job that cannot save its steps keeps its workers, and tries again this often.
inline constexpr absl::Duration kSaveRetryInterval = absl::Seconds(3);
// Updates check only what they write, so frozen weights are compared at this interval.
inline constexpr int64_t kFrozenCompareSteps = 100;

// One job's life. Every event updates what is known and then calls Advance, which works out the one
// thing to do next. A task that is cut short is therefore simply still owed.
//
// Invariant: a job lets go of sound weights only once they are saved, unless it is cancelled with
// `skip_checkpoint`.
class Job {
 public:
  using Changes = std::vector<std::string>;

  Job(store::v1::JobRecord record, worker::v1::ProgressRecord progress_record,
      const Sandbox& sandbox);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  const store::v1::JobRecord& record() const { return record_; }
  const v1::Job& view() const { return record_.job(); }
  bool ended() const;
  bool stopped() const;

  // Puts a job that is new, or that a restarted coordinator has found, in the queue. It waits up to
  // `grace` for the workers that it had.
  void Enqueue(Context& context, absl::Duration grace = {});
  void ExplainWait(std::string reason) { job().set_reason(std::move(reason)); }

  // job_commands.cc. Their errors are in job_service.proto.
  Status Cancel(Context& context, bool skip_checkpoint);
  Status Pause(Context& context);
  Status Checkpoint(Context& context);
  Status Export(Context& context);
  StatusOr<Changes> Update(Context& context, const v1::Amendment& amendment);
  StatusOr<Changes> Resume(Context& context, const v1::ResumeJobRequest& request);
  void Cordon(Context& context, WorkerId worker, const std::string& name);

  // job_members.cc.
  const Crew& crew() const { return crew_; }
  const std::vector<Crew::Member>& members() const { return crew_.members(); }
  // While it waits for workers that it had, it takes no others.
  bool awaits_workers() const { return !absent_.empty(); }
  // How many workers it needs for what it has to do next, and how many it can use.
  int64_t least_workers() const;
  int64_t most_workers() const;
  // Those that could not load it.
  const std::set<WorkerId>& unfit() const { return unfit_; }
  void AddWorkers(Context& context, std::vector<Crew::Member> workers);
  // Takes a worker back if what it has kept is of use, or may yet be.
  bool Readmit(Context& context, Crew::Member member, const worker::v1::RejoinInfo& rejoin_info);
  // A worker has connected, and is not one that Readmit took.
  void StopAwaiting(Context& context, const std::string& name);
  // Releases them at the first barrier at which that loses nothing.
  void LetGo(Context& context, const std::vector<WorkerId>& workers);
  std::vector<WorkerId> TakeReleased() { return crew_.TakeReleased(); }
  void OnWorkerLost(Context& context, WorkerId worker, const std::string& name, const Status& why);
  // Returns the members that have held up the others, for the caller to dismiss.
  std::vector<WorkerId> OnTick(Context& context, absl::Duration elapsed);

  // job_outcomes.cc.
  void OnMessage(Context& context, WorkerId from, worker::v1::ConnectRequest message);
  // job_saving.cc.
  void OnFolderOpened(Context& context, StatusOr<FolderContents> contents);
  void OnCommitted(Context& context, const Status& status);

 private:
  enum class DiskWork : uint8_t { kNone, kOpen, kExport };

  v1::Job& job() { return *record_.mutable_job(); }
  const v1::JobSpec& spec() const { return view().spec(); }
  const v1::Pending& pending() const { return view().pending(); }
  JobFolder folder() const { return {(sandbox_.volume / view().folder()).lexically_normal()}; }
  int64_t step() const { return progress_record_.state().step(); }
  int64_t saved_step() const {
    return view().checkpoints().empty() ? 0 : *view().checkpoints().rbegin();
  }

  // job_planning.cc.
  void Advance(Context& context);
  void Proceed(Context& context);
  // Whether it trains no more until a command is carried out, or its last workers have gone.
  bool Halting() const;
  // Whether a state that is split must go through a checkpoint, to get to the workers that it is to
  // be on.
  bool Rearranging() const;
  bool OwesSnapshot() const;
  bool OwesFiles() const;
  bool CanCompare() const;
  void Wait(Context& context);
  void Regroup(Context& context);
  Status ResumeTraining(worker::v1::FormTask& form);
  void StartNextTask(Context& context);
  void StartComparison(Context& context);
  bool ComparisonDue() const;
  void StartValidation(Context& context, const std::vector<int64_t>& average);
  void StartEvaluation(Context& context, worker::v1::EvaluateTask task);

  // job_commands.cc.
  Status CheckOpenToCommands() const;
  void Accept(Context& context, const char* command, const Changes& changes = {});
  void CarryOutCommands(Context& context);
  void ApplySettings(Context& context);
  void ChangeSpec(v1::JobSpec next, bool goes_on);

  // job_members.cc.
  bool IsGenuine(const worker::v1::ProgressRecord& progress_record) const;
  void Adopt(Context& context, const worker::v1::ProgressRecord& progress_record);
  // Whether it has begun a task that must come before they go.
  bool ReleaseLeavers(Context& context);
  void Release(Context& context, const std::vector<WorkerId>& workers);
  void ReleaseAll(Context& context);
  void TurnAway(Context& context, int rank, const Status& why);
  std::vector<WorkerId> OnStall(Context& context, absl::Duration idle);
  void ListMembers();

  // job_outcomes.cc.
  // Once for each.
  void WarnOfSlowPaths(Context& context, const worker::v1::Report& report);
  void OnOutcome(Context& context, const Crew::Outcome& outcome);
  void OnTaskFailed(Context& context, const Crew::Outcome& outcome);
  // If a worker that holds the weights has no memory to connect to the others: the rank whose going
  // loses no step, if there is one. That is a newcomer, or else that worker.
  std::optional<int> RankToShed(const Crew::Outcome& outcome) const;
  bool CheckData(Context& context, const Crew::Outcome& outcome);
  // Whether the replicas are equal. If not, it has seen to the cure.
  bool CheckReplicas(Context& context, const Crew::Outcome& outcome);
  // Whether every replica's last update wrote the same state. If not, it has seen to the cure.
  bool CheckUpdates(Context& context, const Crew::Outcome& outcome);
  void OnDiverged(Context& context, const std::string& text);
  void OnEvaluationShortOfMemory(Context& context, const Crew::Outcome& outcome);
  void OnFormed(Context& context, const Crew::Outcome& outcome);
  void FitSpec(Reports reports);
  void OnSampled(Context& context, const Crew::Outcome& outcome);

  // job_attempts.cc.
  void OnTrained(Context& context, const Crew::Outcome& outcome);
  // Adds the times and the worker's name to the attempt, and puts it in the history and the
  // progress record.
  void NoteAttempt(Context& context, const Crew::Outcome& outcome, Training::Judgement& judgement);
  void SaveMemory(Context& context, const Training::Judgement& judgement);
  void WarnOfDrillsLeft(Context& context);
  void RollBack(Context& context);

  // job_saving.cc.
  void ReadFolder(Context& context);
  Status CheckSpace(Context& context, const worker::v1::Formed& formed);
  void StartSnapshot(Context& context);
  void AdvanceDraft(Context& context);
  void AbandonDraft(Context& context);
  void OnCheckpointEnded(Context& context, const Status& status);
  void OnCheckpointFailed(Context& context, const PendingCheckpoint& draft, const Status& status);
  // Keeps the workers, whose weights are saved nowhere, and tries again after a while.
  void AwaitDisk(Context& context, const std::string& why, v1::WarningKind kind);
  void ExpireCheckpoints(Context& context);
  void ListCheckpoints();

  // job_exports.cc.
  // The newest checkpoints that count towards checkpoint.average_last, newest first.
  std::vector<int64_t> CheckpointsToAverage() const;
  // The checkpoints whose mean is the job's result; none if that is its weights as they are.
  std::vector<int64_t> SourcesOfExport() const;
  bool ExportsBest() const;
  // Whether the job has stopped early, and its best weights are exported but in no checkpoint.
  bool ModelIsOnlyCopyOfBest() const;
  // Takes the place of an export that could only make the model worse.
  void KeepModel(Context& context, bool final);
  void StartWeightCheck(Context& context);
  void OnWeightsChecked(Context& context, const Crew::Outcome& outcome);
  void StartExport(Context& context, bool final);
  void CommitExport(Context& context, const worker::v1::Saved& saved);
  void OnExportEnded(Context& context, const Status& status);

  // job.cc: the record.
  void SetState(Context& context, v1::JobState state);
  void Enter(Context& context, const v1::StateEvent& state);
  // Ends the job once the steps that its workers hold are saved, unless it has settings to fall
  // back on. For weights that are not to be saved, call ForgetReplicas first.
  void End(Context& context, v1::JobState state, const Status& why = OkStatus(),
           const v1::Recovery* recovery = nullptr);
  // The job was already ending, and its workers could not come together to save their weights.
  void OnLastSaveFailed(Context& context, const Status& why);
  void Stop(Context& context, const v1::StateEvent& state);
  void Warn(Context& context, const std::string& message, v1::WarningKind kind = {});
  // Appends an event to the history, and returns it with its index and time.
  const v1::Event& Note(Context& context, v1::Event event);
  void Save(Context& context);
  // Writes the progress record anew, as of the end of this task.
  void Mark(Context& context, const worker::v1::TaskId& task);
  // Durably stops counting on any replica, so that the job goes on from a checkpoint.
  void ForgetReplicas(Context& context);

  store::v1::JobRecord record_;
  worker::v1::ProgressRecord progress_record_;
  const Sandbox& sandbox_;
  Crew crew_;
  CheckpointIndex ledger_;
  Speedometer speedometer_;
  std::unique_ptr<Training> training_;  // Null, or at the progress record.

  std::multiset<std::string> absent_;  // The names of the workers that it waits for.
  absl::Duration grace_left_;
  std::set<WorkerId> unfit_;
  std::set<std::string> slow_paths_;  // That it has warned of.
  int stalls_ = 0;                    // Since the last attempt.
  int64_t generations_without_a_step_ = 0;
  bool suspects_replicas_ = false;
  int64_t compared_step_ = 0;  // The last at which the replicas were found equal.
  double guessing_loss_ = 0;   // As in Formed.
  // After running out of memory: the most samples that an evaluation takes at once.
  std::optional<int32_t> evaluation_limit_;
  std::string rollback_reason_;  // For the event, which waits until the checkpoint has loaded.

  DiskWork disk_work_ = DiskWork::kNone;
  // The checkpoint to go on from, if the folder has been read since the last generation.
  std::optional<StatusOr<std::optional<store::v1::Manifest>>> source_;
  int64_t free_bytes_ = 0;  // At that time.
  std::optional<PendingCheckpoint> draft_;
  int64_t failed_step_ = 0;  // Of the last checkpoint that could not be written.
  bool owes_expiry_ = false;
  bool awaits_disk_ = false;  // And has said so.
  absl::Duration save_delay_;

  struct WeightCheck {
    int64_t step = 0;
    double loss = 0;
  };
  std::optional<WeightCheck> passed_check_;
  Path export_staging_;
  bool export_is_final_ = false;
  std::vector<v1::ExportedFile> staged_files_;
};

}  // namespace halfstep::coordinator
