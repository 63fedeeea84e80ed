#include "coordinator/job/transaction.h"

#include <algorithm>
#include <utility>

#include "common/spec/protocol.h"
#include "common/spec/words.h"
#include "common/text.h"

namespace halfstep::coordinator {

std::string ReasonText(const std::string& text) {
  constexpr size_t kMaxReasonBytes = 1500;
  return Abridge(Printable(text), kMaxReasonBytes);
}

const v1::Event& Transaction::Note(v1::Event event) {
  const v1::Goodput& goodput = job.time.record().goodput();
  if (event.has_checkpoint()) *event.mutable_checkpoint()->mutable_goodput() = goodput;
  if (HasStopped(event.state().state())) *event.mutable_state()->mutable_goodput() = goodput;
  job.history.Append(now(), event);
  Emit(AppendEvent{job.id, std::move(event)});
  return std::get<AppendEvent>(context_.effects.back()).event;
}

void Transaction::Warn(const std::string& message, v1::WarningKind kind) {
  v1::Event event;
  event.mutable_warning()->set_message(ReasonText(message));
  if (kind != v1::WARNING_KIND_UNSPECIFIED) event.mutable_warning()->set_kind(kind);
  Note(std::move(event));
}

void Transaction::MarkProgress(const worker::v1::TaskId& task) {
  job.progress.Mark(task, job.time.record());
  Emit(SaveProgress{job.id, job.progress.record()});
}

void Transaction::Enter(v1::JobState state) {
  v1::StateEvent event;
  event.set_state(state);
  Enter(event);
}

void Transaction::Enter(const v1::StateEvent& state) {
  if (!job.lifecycle.Enter(state)) return;
  job.history.ClearTimeLeft();
  v1::Event event;
  *event.mutable_state() = state;
  Note(std::move(event));
}

void Transaction::Direct(std::vector<WorkerId> to, worker::v1::Directive directive) {
  Send send{.to = std::move(to)};
  *send.message.mutable_directive() = std::move(directive);
  Emit(std::move(send));
}

void Transaction::StartTask(worker::v1::Plan plan) {
  HS_CHECK(job.membership.state() == Membership::State::kFormed);
  *plan.mutable_id() = job.barrier.NextTask();
  plan.set_wants_digest(WantsDigest(plan, job.membership.ranks(), job.progress.record()));
  worker::v1::Directive directive = job.barrier.TakeDecision();
  job.barrier.Open(now(), plan, job.membership.ranks());
  job.watchdog.OnProgress();
  *directive.mutable_plan() = std::move(plan);
  Direct(job.membership.RankedIds(), std::move(directive));
}

void Transaction::FlushDecision() {
  if (job.barrier.state() == Barrier::State::kDecided)
    Direct(job.membership.RankedIds(), job.barrier.TakeDecision());
}

void Transaction::SendRelease(std::vector<WorkerId> workers) {
  Direct(std::move(workers), ReleaseFrom(job.id, job.membership.generation()));
}

void Transaction::RemoveMember(WorkerId worker) {
  job.watchdog.Forget(worker);
  job.paces.Forget(worker);
  if (job.membership.Remove(worker)) EndGeneration();
}

void Transaction::Release(const std::vector<WorkerId>& workers) {
  if (workers.empty()) return;
  FlushDecision();
  SendRelease(workers);
  for (const WorkerId id : workers) RemoveMember(id);
  released_.insert(released_.end(), workers.begin(), workers.end());
}

void Transaction::KeepOut(WorkerId worker, bool cordons) {
  job.membership.MarkLeaving(worker);
  cordons ? faulty_.push_back(worker) : job.membership.MarkUnfit(worker);
}

void Transaction::ReleaseAll() {
  std::vector<WorkerId> all(job.members().size());
  std::ranges::transform(job.members(), all.begin(), &Member::id);
  Release(all);
}

void Transaction::EndGeneration() {
  job.time.OnCutShort();
  job.barrier.CutShort();
  job.membership.EndGeneration();
}

void Transaction::ForgetReplicas() {
  job.progress.ForgetWeights();
  job.restorer.Invalidate();
  job.checkpointer.ForgetFailures();
  job.checkpoints.CancelExpiry();
  job.exporter.ForgetCheck();
  EndGeneration();
  // After every record that a worker can have, and before the next generation's first.
  MarkProgress(job.barrier.TaskOf(job.membership.generation() + 1, 0));
}

}  // namespace halfstep::coordinator
