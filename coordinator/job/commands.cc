#include "coordinator/job/commands.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/spec/words.h"
#include "coordinator/job/checkpoints.h"
#include "coordinator/job/ending.h"
#include "coordinator/job/engines.h"

namespace halfstep::coordinator {
namespace {

using Command = Lifecycle::Command;

v1::Event CommandAt(int64_t step, const char* command, const std::string& by,
                    const Changes& changes = {}) {
  constexpr size_t kMaxChangeBytes = 300;
  constexpr size_t kMaxChangesNoted = 50;
  v1::Event event;
  event.mutable_command()->set_command(command);
  event.mutable_command()->set_step(step);
  if (!by.empty()) event.mutable_command()->set_by(by);
  for (const std::string& change :
       std::span(changes).first(std::min(changes.size(), kMaxChangesNoted)))
    event.mutable_command()->add_changes(Abridge(Printable(change), kMaxChangeBytes));
  return event;
}

// A new command is a reason to try again what has failed.
void AcceptCommand(Transaction& tx, Command command, const char* name) {
  tx.job.lifecycle.Request(command);
  tx.Note(CommandAt(tx.job.history.progress().step(), name, tx.caller()));
  tx.job.checkpointer.ForgetFailures();
  tx.job.watchdog.ForgiveGenerations();
}

// The step of the checkpoint that `request` names, if it names one.
StatusOr<std::optional<int64_t>> ChosenStep(const JobParts& job,
                                            const v1::ExportJobRequest& request) {
  const std::vector<int64_t>& steps = job.checkpoints.published();
  if (request.best() && !job.checkpoints.published_best()) {
    return Error(StatusCode::kFailedPrecondition,
                 "{} has no checkpoint that was validated; give a --step in place of --best",
                 job.id);
  }
  if (request.best()) return job.checkpoints.published_best();
  if (!request.has_step()) return std::nullopt;
  if (std::ranges::count(steps, request.step()) > 0) return request.step();
  return Invalid("{} has no checkpoint at step {}{}{}", job.id, request.step(),
                 steps.empty() ? "" : "; choose one of ", fmt::join(steps, ", "));
}

// Puts a job that had stopped in the queue, with no earlier workers to wait for.
void Enqueue(Transaction& tx) {
  tx.job.rejoin.Begin({}, absl::ZeroDuration());
  tx.Enter(v1::JOB_STATE_QUEUED);
}

}  // namespace

void OnRestarted(Transaction& tx, std::span<const std::string> workers, absl::Duration grace) {
  tx.job.rejoin.Begin(workers, grace);
  v1::StateEvent queued;
  queued.set_state(v1::JOB_STATE_QUEUED);
  queued.set_after_restart(true);
  tx.Enter(queued);
}

void OnSubmitted(Transaction& tx) {
  v1::StateEvent queued;
  queued.set_state(v1::JOB_STATE_QUEUED);
  if (!tx.caller().empty()) queued.set_by(tx.caller());
  tx.Enter(queued);
}

void NotePreemption(Transaction& tx, int workers, const std::string& job_id) {
  v1::Event event;
  event.mutable_preemption()->set_step(tx.job.history.progress().step());
  event.mutable_preemption()->set_workers(workers);
  event.mutable_preemption()->set_job(job_id);
  tx.Note(std::move(event));
}

Status CancelJob(Transaction& tx, bool skip_checkpoint) {
  JobParts& job = tx.job;
  if (job.lifecycle.public_state() == v1::JOB_STATE_CANCELLED) return OkStatus();
  if (job.lifecycle.state() == Lifecycle::State::kEnded) {
    return Error(StatusCode::kFailedPrecondition, "{} has already {}", job.id,
                 WordFor(job.lifecycle.public_state()));
  }
  if (!job.lifecycle.Pending(Command::kCancel)) AcceptCommand(tx, Command::kCancel, "cancel");
  if (skip_checkpoint) {
    job.rejoin.GiveUp();
    AbandonCheckpoint(tx);
  }
  if (skip_checkpoint || !(job.rejoin.awaiting() || OwesFiles(job.Facts()))) tx.ForgetReplicas();
  if (job.lifecycle.stopped()) StopJob(tx);
  return OkStatus();
}

Status PauseJob(Transaction& tx) {
  const Lifecycle& lifecycle = tx.job.lifecycle;
  HS_RETURN_IF_ERROR(lifecycle.CheckOpenToCommands(tx.job.id));
  if (!lifecycle.stopped() && !lifecycle.Pending(Command::kPause))
    AcceptCommand(tx, Command::kPause, "pause");
  return OkStatus();
}

Status RequestCheckpoint(Transaction& tx) {
  JobParts& job = tx.job;
  HS_RETURN_IF_ERROR(job.lifecycle.CheckOpenToCommands(job.id));
  if (job.history.progress().step() == 0 && job.lifecycle.public_state() != v1::JOB_STATE_RUNNING)
    return Error(StatusCode::kFailedPrecondition,
                 "{} has yet to take a step; try again when it has", job.id);
  if (job.lifecycle.stopped()) return OkStatus();
  job.checkpointer.OnCommand();
  AcceptCommand(tx, Command::kCheckpoint, "checkpoint");
  return OkStatus();
}

Status RequestExport(Transaction& tx, const v1::ExportJobRequest& request) {
  JobParts& job = tx.job;
  HS_ASSIGN_OR_RETURN(const std::optional<int64_t> step, ChosenStep(job, request));
  if (job.lifecycle.Pending(Command::kExport)) {
    if (job.lifecycle.export_step() == step) return OkStatus();
    return Error(StatusCode::kFailedPrecondition,
                 "{} is exporting other weights; try again when that is done", job.id);
  }
  const bool stopped = job.lifecycle.stopped();
  if (!stopped) HS_RETURN_IF_ERROR(job.lifecycle.CheckOpenToCommands(job.id));
  const int64_t saved = job.checkpoints.saved_step();
  const int64_t reached = job.history.progress().step();
  if (saved == 0 && (stopped || reached == 0))
    return Error(StatusCode::kFailedPrecondition, "{} has no trained weights to export", job.id);
  if (job.lifecycle.public_state() == v1::JOB_STATE_SUCCEEDED && saved < reached) {
    return Error(
        StatusCode::kFailedPrecondition,
        "{}'s last steps are in its model but in no checkpoint, so an export would undo them",
        job.id);
  }
  AcceptCommand(tx, Command::kExport, "export");
  job.lifecycle.ChooseExportStep(step);
  if (stopped) Enqueue(tx);
  return OkStatus();
}

StatusOr<Changes> UpdateJob(Transaction& tx, const v1::Amendment& amendment) {
  JobParts& job = tx.job;
  HS_RETURN_IF_ERROR(job.lifecycle.CheckOpenToCommands(job.id));
  // An attempt may be on its way.
  const int64_t reached =
      job.history.progress().step() + (job.barrier.state() == Barrier::State::kCollecting ? 1 : 0);
  HS_ASSIGN_OR_RETURN(
      Changes changes,
      job.settings.Propose(amendment, reached, job.checkpoints.saved_step(), tx.caller()));
  if (changes.empty()) return changes;
  job.checkpointer.ForgetFailedStep();
  if (job.lifecycle.stopped()) ApplySettings(tx);
  return changes;
}

StatusOr<Changes> ResumeJob(Transaction& tx, const v1::ResumeJobRequest& request) {
  JobParts& job = tx.job;
  if (!job.lifecycle.stopped()) {
    return Error(StatusCode::kFailedPrecondition,
                 "{} is {}; only a job that is paused or has ended can be resumed", job.id,
                 WordFor(job.lifecycle.public_state()));
  }
  const int64_t saved = job.checkpoints.saved_step();
  const int64_t from = request.has_from_step() ? request.from_step() : saved;
  if (from != 0 && std::ranges::count(job.checkpoints.published(), from) == 0) {
    return Invalid("{} has no checkpoint at step {}; choose 0 for the start{}{}", job.id, from,
                   saved > 0 ? ", or one of " : "", fmt::join(job.checkpoints.published(), ", "));
  }
  const bool keeps_engine = from > 0 && !job.engine.is_open();
  HS_ASSIGN_OR_RETURN(
      Changes changes, job.settings.Resume(request, from, saved > 0, [&](const v1::JobSpec& next) {
        return keeps_engine ? CheckKeepsEngine(next, job.engine.name()) : OkStatus();
      }));
  if (!keeps_engine) job.engine.Reopen(job.spec());
  job.lifecycle.Reopen();
  job.membership.ForgetPast(/*with_size=*/true);
  job.consistency.ForgiveDivergences();
  job.restorer.OnResumed(request.has_from_step() ? std::optional(from) : std::nullopt,
                         job.lifecycle.public_state() == v1::JOB_STATE_FAILED);
  tx.Note(CommandAt(from, "resume", tx.caller(), changes));
  Enqueue(tx);
  return changes;
}

void CordonMember(Transaction& tx, WorkerId worker, const std::string& name) {
  v1::Event event = CommandAt(tx.job.history.progress().step(), "cordon", tx.caller());
  event.mutable_command()->set_worker(name);
  tx.Note(std::move(event));
  tx.job.membership.MarkLeaving(worker);
}

void ApplySettings(Transaction& tx) {
  JobParts& job = tx.job;
  const int64_t saved = job.checkpoints.saved_step();
  const std::string by = job.settings.pending_by();
  const StatusOr<Changes> changes = job.settings.ApplyPending(saved);
  if (!changes.ok()) {
    tx.Warn("the settings were not changed: " + Message(changes.status()),
            v1::WARNING_KIND_COMMAND_FAILED);
    return;
  }
  tx.Note(CommandAt(saved, "set", by, *changes));
  if (job.restorer.setbacks().has_earliest_step()) job.restorer.SetEarliestStep(saved);
  job.watchdog.ForgiveGenerations();
  job.membership.ForgetMemory();
  tx.ForgetReplicas();
  for (size_t i = job.spec().workers().max(); i < job.members().size(); ++i)
    job.membership.MarkLeaving(job.members()[i].id);
}

}  // namespace halfstep::coordinator
