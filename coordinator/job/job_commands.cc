// What people ask of a Job. A command is on disk when it returns, and is carried out at a barrier.

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "common/spec/amendment.h"
#include "common/spec/changes.h"
#include "common/spec/protocol.h"
#include "common/spec/words.h"
#include "coordinator/job/job.h"

namespace halfstep::coordinator {
namespace {

// These make it another job, or can be refused only by a worker.
constexpr std::array kKeysForResume = {"name:",       "seed:",         "data.",
                                       "batch.size:", "batch.tokens:", "optimizer.kind:"};
constexpr size_t kMaxChangeBytes = 300;
constexpr size_t kMaxChangesNoted = 50;

v1::Event CommandAt(int64_t step, const char* command, const Job::Changes& changes) {
  v1::Event event;
  event.mutable_command()->set_command(command);
  event.mutable_command()->set_step(step);
  for (const std::string& change :
       std::span(changes).first(std::min(changes.size(), kMaxChangesNoted)))
    event.mutable_command()->add_changes(Abridge(Printable(change), kMaxChangeBytes));
  return event;
}

}  // namespace

Status Job::CheckOpenToCommands() const {
  if (ended()) {
    return Error(
        StatusCode::kFailedPrecondition, "{} has {}; `halfstep resume` would start it again",
        view().id(),
        view().state() == v1::JOB_STATE_CANCELLED ? "been cancelled" : WordFor(view().state()));
  }
  if (!view().cancelling() && !record_.has_ending()) return OkStatus();
  return Error(StatusCode::kFailedPrecondition,
               "{} is writing its last files; try again once it has stopped", view().id());
}

void Job::Accept(Context& context, const char* command, const Changes& changes) {
  Note(context, CommandAt(view().progress().step(), command, changes));
  failed_step_ = 0;
  awaits_disk_ = false;
  save_delay_ = {};
  generations_without_a_step_ = 0;
  Save(context);
}

Status Job::Cancel(Context& context, bool skip_checkpoint) {
  if (view().state() == v1::JOB_STATE_CANCELLED) return OkStatus();
  if (ended()) {
    return Error(StatusCode::kFailedPrecondition, "{} has already {}", view().id(),
                 WordFor(view().state()));
  }
  job().mutable_pending()->clear_export_();
  if (record_.ending().state() == v1::JOB_STATE_PAUSED) record_.clear_ending();
  if (!view().cancelling()) {
    job().set_cancelling(true);
    Accept(context, "cancel");
  }
  if (skip_checkpoint) {
    absent_.clear();
    AbandonDraft(context);
  }
  if (skip_checkpoint || !(awaits_workers() || OwesFiles())) ForgetReplicas(context);
  stopped() ? CarryOutCommands(context) : Advance(context);
  return OkStatus();
}

Status Job::Pause(Context& context) {
  HS_RETURN_IF_ERROR(CheckOpenToCommands());
  if (stopped() || pending().pause()) return OkStatus();
  job().mutable_pending()->set_pause(true);
  Accept(context, "pause");
  Advance(context);
  return OkStatus();
}

Status Job::Checkpoint(Context& context) {
  HS_RETURN_IF_ERROR(CheckOpenToCommands());
  if (view().progress().step() == 0 && view().state() != v1::JOB_STATE_RUNNING)
    return Error(StatusCode::kFailedPrecondition, "{} has yet to take a step", view().id());
  if (stopped()) return OkStatus();
  job().mutable_pending()->set_checkpoint(true);
  if (draft_) draft_->answers_command = false;
  Accept(context, "checkpoint");
  Advance(context);
  return OkStatus();
}

Status Job::Export(Context& context) {
  if (pending().export_()) return OkStatus();
  if (!stopped()) HS_RETURN_IF_ERROR(CheckOpenToCommands());
  if (saved_step() == 0 && (stopped() || view().progress().step() == 0))
    return Error(StatusCode::kFailedPrecondition, "{} has no trained weights to export",
                 view().id());
  if (view().state() == v1::JOB_STATE_SUCCEEDED && saved_step() < view().progress().step()) {
    return Error(
        StatusCode::kFailedPrecondition,
        "{}'s last steps are in its model but in no checkpoint, so an export would undo them",
        view().id());
  }
  job().mutable_pending()->set_export_(true);
  if (stopped()) {
    record_.mutable_ending()->set_state(view().state());
    if (!view().reason().empty()) record_.mutable_ending()->set_reason(view().reason());
    record_.set_ending_invalid(view().invalid());
  }
  Accept(context, "export");
  stopped() ? Enqueue(context) : Advance(context);
  return OkStatus();
}

StatusOr<Job::Changes> Job::Update(Context& context, const v1::Amendment& amendment) {
  HS_RETURN_IF_ERROR(CheckOpenToCommands());
  const v1::JobSpec& before = pending().has_spec() ? pending().spec() : spec();
  HS_ASSIGN_OR_RETURN(v1::JobSpec next, Amend(before, amendment));
  for (const std::string& change : ListChanges(before, next)) {
    if (ChangesModel(change) || std::ranges::any_of(kKeysForResume, [&](const char* key) {
          return change.starts_with(key);
        }))
      return Invalid(
          "`set` cannot make the change {}; pause the job and use `resume --set`, with "
          "`--from-step 0` if its checkpoints cannot carry on",
          change);
  }
  // An attempt may be on its way.
  const int64_t reached = view().progress().step() + (crew_.busy() ? 1 : 0);
  if (next.has_steps() && next.steps() < reached && next.steps() != before.steps())
    return Invalid("steps is {}, but the job has come to step {}", next.steps(), reached);
  HS_ASSIGN_OR_RETURN(next, CarryOn(before, next, saved_step()));
  Changes changes = ListChanges(before, next);
  if (changes.empty()) return changes;
  if (amendment.set().batch().has_micro_size()) record_.set_chooses_micro_size(false);
  *job().mutable_pending()->mutable_spec() = std::move(next);
  failed_step_ = 0;
  Save(context);
  stopped() ? ApplySettings(context) : Advance(context);
  return changes;
}

StatusOr<Job::Changes> Job::Resume(Context& context, const v1::ResumeJobRequest& request) {
  if (!stopped()) {
    return Error(StatusCode::kFailedPrecondition,
                 "{} is {}; only a job that is paused or has ended can be resumed", view().id(),
                 WordFor(view().state()));
  }
  const int64_t from = request.has_from_step() ? request.from_step() : saved_step();
  if (from != 0 && std::ranges::count(view().checkpoints(), from) == 0) {
    return Invalid("{} has no checkpoint at step {}; choose 0 for the start{}{}", view().id(), from,
                   saved_step() > 0 ? ", or one of " : "", fmt::join(view().checkpoints(), ", "));
  }
  HS_ASSIGN_OR_RETURN(v1::JobSpec next, ResolveSpec(request.has_spec() ? request.spec() : spec()));
  HS_ASSIGN_OR_RETURN(next, Amend(std::move(next), request.amendment()));
  if (from > 0) {
    HS_ASSIGN_OR_RETURN(next, CarryOn(spec(), next, from));
  }
  Changes changes = ListChanges(spec(), next);
  if (request.spec().batch().has_micro_size() || request.amendment().set().batch().has_micro_size())
    record_.set_chooses_micro_size(false);
  ChangeSpec(std::move(next), /*goes_on=*/false);
  job().set_invalid(false);
  record_.set_size(0);
  store::v1::Setbacks& setbacks = *record_.mutable_setbacks();
  setbacks.clear_earliest_step();
  setbacks.clear_divergences();
  // Whoever resumes a failed job has changed what failed, so its samples deserve another try.
  if (view().state() == v1::JOB_STATE_FAILED) {
    setbacks.clear_rollbacks();
    setbacks.clear_passed_over();
  }
  if (request.has_from_step()) {
    setbacks.set_rollback_step(from);
    setbacks.set_retiring(true);
    setbacks.set_keeps_retired(true);
    setbacks.set_tentative(true);
    rollback_reason_ = "it was resumed from there";
  }
  Note(context, CommandAt(from, "resume", changes));
  Enqueue(context);
  return changes;
}

void Job::Cordon(Context& context, WorkerId worker, const std::string& name) {
  v1::Event event = CommandAt(view().progress().step(), "cordon", {});
  event.mutable_command()->set_worker(name);
  Note(context, std::move(event));
  LetGo(context, {worker});
}

// Once the steps so far are in a checkpoint.
void Job::CarryOutCommands(Context& context) {
  if (pending().has_spec()) ApplySettings(context);
  v1::StateEvent next = record_.ending();
  if (!record_.has_ending()) {
    if (!view().cancelling() && !pending().pause()) return;
    next.set_state(view().cancelling() ? v1::JOB_STATE_CANCELLED : v1::JOB_STATE_PAUSED);
  }
  Stop(context, next);
}

void Job::ChangeSpec(v1::JobSpec next, bool goes_on) {
  // With nothing to lose, the next `resume` is better off building on this one.
  if (!record_.has_fallback() && (goes_on || saved_step() > 0))
    *record_.mutable_fallback()->mutable_spec() = spec();
  if (record_.has_fallback()) record_.mutable_fallback()->set_goes_on(goes_on);
  *job().mutable_spec() = std::move(next);
}

// The workers load the checkpoint under the new settings, just as they would after any later fault.
void Job::ApplySettings(Context& context) {
  const StatusOr<v1::JobSpec> next = CarryOn(spec(), pending().spec(), saved_step());
  job().mutable_pending()->clear_spec();
  if (!next.ok()) {
    Warn(context, "the settings were not changed: " + Message(next.status()),
         v1::WARNING_KIND_COMMAND_FAILED);
    return Save(context);
  }
  Note(context, CommandAt(saved_step(), "set", ListChanges(spec(), *next)));
  ChangeSpec(*next, /*goes_on=*/true);
  if (record_.setbacks().has_earliest_step())
    record_.mutable_setbacks()->set_earliest_step(saved_step());
  generations_without_a_step_ = 0;
  ForgetReplicas(context);
  int64_t room = spec().workers().max();
  for (const Crew::Member& member : members()) {
    if (--room < 0) crew_.MarkLeaving(member.id);
  }
}

}  // namespace halfstep::coordinator
