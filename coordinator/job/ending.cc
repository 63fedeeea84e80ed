#include "coordinator/job/ending.h"

#include <utility>

namespace halfstep::coordinator {
namespace {

// The job was already ending, and its workers could not come together to save their weights.
void OnLastSaveFailed(Transaction& tx, const Status& why) {
  JobParts& job = tx.job;
  tx.Warn(fmt::format("the checkpoint at step {} failed: {}", job.step(), Message(why)),
          v1::WARNING_KIND_CHECKPOINT_FAILED);
  // A worker that has all of the state can save it alone, with no network.
  std::vector<WorkerId> others;
  bool has_saver = false;
  for (const Member& member : job.members()) {
    if (!job.IsCurrent(member) || std::exchange(has_saver, true)) others.push_back(member.id);
  }
  if (IsSplit(job.spec()) || others.empty()) return tx.ForgetReplicas();
  tx.Release(others);
  job.watchdog.ForgiveGenerations();
}

// The job had stopped, and was woken only for an export. It goes back to the state that it had.
void OnLateExportFailed(Transaction& tx, const Status& why) {
  tx.Warn("cannot export the model: " + Message(why), v1::WARNING_KIND_EXPORT_FAILED);
  tx.job.lifecycle.Clear(Lifecycle::Command::kExport);
  tx.job.watchdog.ForgiveGenerations();
  tx.ForgetReplicas();
}

}  // namespace

void EndJob(Transaction& tx, v1::JobState state, const Status& why, const v1::Recovery* recovery) {
  JobParts& job = tx.job;
  const Settings::Reversal reversal = job.settings.FallBack();
  if (reversal.goes_on) {
    tx.Warn("the settings were changed back: " + Message(why), v1::WARNING_KIND_COMMAND_FAILED);
    job.watchdog.ForgiveGenerations();
    return tx.ForgetReplicas();
  }
  if (!reversal.dropped.empty()) {
    tx.Warn(fmt::format("the job could not start, so these changes were not kept: {}",
                        fmt::join(reversal.dropped, "; ")),
            v1::WARNING_KIND_COMMAND_FAILED);
  }
  if (job.lifecycle.ending() && job.lifecycle.Pending(Lifecycle::Command::kExport)) {
    if (!why.ok()) return OnLateExportFailed(tx, why);
  } else if (job.lifecycle.ending() && job.holds_state()) {
    return OnLastSaveFailed(tx, why);
  }
  Lifecycle::Ending ending{.invalid = absl::IsInvalidArgument(why)};
  ending.event.set_state(state);
  if (!why.ok()) ending.event.set_reason(ReasonText(Message(why)));
  if (recovery != nullptr) *ending.event.mutable_recovery() = *recovery;
  job.lifecycle.BeginEnding(std::move(ending));
  job.watchdog.ForgiveGenerations();
  job.checkpointer.ForgetFailedStep();
  // A job that succeeds has its weights in the model, even if its last checkpoint failed.
  if (state == v1::JOB_STATE_SUCCEEDED || !OwesSnapshot(job.Facts())) tx.ForgetReplicas();
}

void StopJob(Transaction& tx) {
  JobParts& job = tx.job;
  const v1::StateEvent state = job.lifecycle.OwedStop().value();
  job.lifecycle.FinishStopping();
  job.settings.DropPending();
  job.restorer.OnStopped();
  job.rejoin.GiveUp();
  tx.Enter(state);
  tx.ForgetReplicas();
  tx.ReleaseAll();
  tx.Emit(Retire{job.folder.staging(), job.folder.trash()});
  job.checkpoints.Close();
  job.membership.ForgetPast(/*with_size=*/false);
  job.settings.LimitEvaluation(std::nullopt);
  job.watchdog.ForgiveAll();
}

}  // namespace halfstep::coordinator
