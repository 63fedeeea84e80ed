#include "coordinator/job/reports.h"

#include <algorithm>

#include "common/spec/fault_text.h"
#include "common/spec/protocol.h"
#include "common/text.h"
#include "coordinator/job/attempts.h"
#include "coordinator/job/ending.h"
#include "coordinator/job/engines.h"
#include "coordinator/job/evaluations.h"
#include "coordinator/job/exports.h"
#include "coordinator/job/generations.h"
#include "coordinator/job/members.h"

namespace halfstep::coordinator {
namespace {

void NoteDivergence(Transaction& tx, const v1::DivergenceEvent& divergence) {
  v1::Event event;
  *event.mutable_divergence() = divergence;
  tx.Note(std::move(event));
}

// The divergent replica's gradients are in every other by now, so only a rollback cures it.
void RollBackDivergence(Transaction& tx, const v1::DivergenceEvent& divergence) {
  const std::string text = DivergenceText(divergence);
  const bool gives_up = tx.job.consistency.CountDivergence();
  tx.job.restorer.ExplainRollback(text);
  tx.ForgetReplicas();
  if (!gives_up) return;
  FailJob(tx, Error(StatusCode::kAborted,
                    "{}, even after {} rollbacks; keep a faulty device out with `halfstep workers "
                    "--cordon NAME`, and give all workers one build and one kind of processor",
                    text, kMaxDivergences));
}

// Whether every replica's last update wrote the same state. If not, the job rolls back.
bool UpdatesAgree(Transaction& tx, const TaskOutcome& outcome) {
  JobParts& job = tx.job;
  const auto finding = job.consistency.CheckUpdates(outcome.reports, job.members(), job.step());
  if (!finding.divergence) return true;
  NoteDivergence(tx, *finding.divergence);
  RollBackDivergence(tx, *finding.divergence);
  return false;
}

// Whether the replicas are equal. If not, the divergent ones are to copy a good one, or the job
// rolls back.
bool DigestsAgree(Transaction& tx, const TaskOutcome& outcome) {
  JobParts& job = tx.job;
  const auto finding =
      job.consistency.CheckDigests(outcome.reports, job.members(), job.progress.record());
  if (finding.divergence) NoteDivergence(tx, *finding.divergence);
  if (finding.divergence && !finding.vote.repairable) {
    RollBackDivergence(tx, *finding.divergence);
    return false;
  }
  job.progress.OnCompared(finding.vote.digest, finding.later_digests);
  job.membership.SetCurrent(job.progress.weights(), finding.vote.stale);
  tx.MarkProgress(outcome.plan.id());
  return !finding.divergence;
}

// If a worker that holds the weights has no memory to connect to the others: the rank whose going
// loses no step, if there is one. That is a newcomer, or else that worker.
std::optional<int> RankToShed(const JobParts& job, const TaskOutcome& outcome) {
  if (!outcome.plan.has_form() || !absl::IsResourceExhausted(outcome.error) || !job.holds_state())
    return std::nullopt;
  for (int rank = job.membership.ranks(); rank-- > 0;) {
    if (!job.IsCurrent(job.members()[rank])) return rank;
  }
  if (IsSplit(job.spec()) || job.membership.ranks() == 1) return std::nullopt;
  return outcome.error_rank;
}

void OnTaskFailed(Transaction& tx, const TaskOutcome& outcome) {
  JobParts& job = tx.job;
  const Status& error = outcome.error;
  if (absl::IsDataLoss(error) && outcome.plan.form().has_checkpoint()) {
    job.checkpoints.MarkDamaged(job.step(), error);
    tx.ForgetReplicas();
  } else if (IsUnsupported(error) && job.engine.is_open()) {
    OnNativeEngineDeclined(tx, error);
  } else if (absl::IsUnavailable(error)) {
    tx.Warn(Message(error));
  } else if (outcome.copies_from_peers && !job.IsCurrent(job.members()[outcome.error_rank])) {
    TurnAway(tx, outcome.error_rank, error);
  } else if (const std::optional<int> rank = RankToShed(job, outcome)) {
    TurnAway(tx, *rank, error);
  } else if (outcome.plan.has_evaluate() && absl::IsResourceExhausted(error)) {
    OnEvaluationShortOfMemory(tx, outcome);
  } else if (outcome.plan.has_sample() && absl::IsResourceExhausted(error)) {
    OnSampled(tx, outcome);
  } else {
    FailJob(tx, error);
  }
}

void OnTaskEnded(Transaction& tx, const TaskOutcome& outcome) {
  JobParts& job = tx.job;
  const worker::v1::Plan& plan = outcome.plan;
  if (outcome.cut_short) tx.EndGeneration();
  if (!UpdatesAgree(tx, outcome)) return;
  if (plan.has_form() && NeedsMoreShards(tx, outcome)) return;
  if (plan.has_snapshot()) {
    if (!DigestsAgree(tx, outcome) || job.checkpointer.pending() == nullptr) return;
    for (int rank = 0; rank < std::ssize(outcome.reports); ++rank)
      job.checkpointer.OnReport(job.members()[rank].id, outcome.reports[rank]);
    job.checkpointer.OnSnapshotTaken();
  } else if (plan.has_export_()) {
    if (!DigestsAgree(tx, outcome)) return;
    outcome.error.ok() ? CommitExport(tx, outcome.reports.front().saved())
                       : OnExportEnded(tx, outcome.error);
  } else if (!outcome.error.ok()) {
    OnTaskFailed(tx, outcome);
  } else if (plan.has_form()) {
    const bool accepted = CheckLoadedInputs(tx, outcome);
    // A job that fails over its inputs still saves its weights, in the generation that has formed.
    const bool connected = accepted || job.membership.state() == Membership::State::kForming;
    if (connected && DigestsAgree(tx, outcome) && accepted) OnFormed(tx, outcome);
  } else if (plan.has_train()) {
    std::ranges::all_of(outcome.reports, &worker::v1::Report::has_trained)
        ? OnAttemptReported(tx, outcome)
        : OnAttemptDeferred(tx, outcome);
  } else if (plan.has_evaluate()) {
    plan.evaluate().training_samples() > 0 ? OnWeightsChecked(tx, outcome)
                                           : OnValidated(tx, outcome);
  } else if (plan.has_sample()) {
    OnSampled(tx, outcome);
  } else {
    DigestsAgree(tx, outcome);
  }
}

bool OnTaskReport(Transaction& tx, WorkerId from, worker::v1::Report report) {
  JobParts& job = tx.job;
  for (const std::string& what : report.slow_paths()) {
    if (job.history.IsNewSlowPath(ReasonText(what))) tx.Warn(what, v1::WARNING_KIND_SLOW_PATH);
  }
  const std::optional<int> rank = job.membership.RankOf(from);
  if (!rank || !job.barrier.Expects(*rank, report.task())) return false;
  job.watchdog.OnProgress();
  const std::optional<TaskOutcome> outcome =
      job.barrier.OnReport(tx.now(), *rank, job.members()[*rank].name, std::move(report));
  if (outcome) OnTaskEnded(tx, *outcome);
  return outcome.has_value();
}

void RelayRendezvous(Transaction& tx, WorkerId from, const worker::v1::RendezvousEntry& entry) {
  const JobParts& job = tx.job;
  if (job.barrier.state() != Barrier::State::kCollecting || !job.membership.RankOf(from) ||
      !BelongsTo(entry, job.barrier.task()))
    return;
  Send send{.to = job.membership.RankedIds()};
  std::erase(send.to, from);
  *send.message.mutable_rendezvous() = entry;
  tx.Emit(std::move(send));
}

}  // namespace

bool OnMemberMessage(Transaction& tx, WorkerId from, worker::v1::ConnectRequest message) {
  JobParts& job = tx.job;
  if (message.has_report()) return OnTaskReport(tx, from, std::move(*message.mutable_report()));
  if (message.has_written() && job.checkpointer.pending() != nullptr) {
    job.checkpointer.OnReport(from, message.written());
    return job.checkpointer.pending()->writers.empty();
  }
  if (message.has_rendezvous()) RelayRendezvous(tx, from, message.rendezvous());
  if (message.has_heartbeat()) {
    const std::string& note = message.heartbeat().note();
    if (job.lifecycle.public_state() == v1::JOB_STATE_STARTING && !note.empty())
      job.lifecycle.Explain(Abridge(Printable(note), 300));
    job.watchdog.OnHeartbeat(from, message.heartbeat());
  }
  return false;
}

}  // namespace halfstep::coordinator
