// A Job's record: its state, its history and its progress record.

#include "coordinator/job/job.h"

#include "common/spec/spec.h"
#include "common/spec/words.h"

namespace halfstep::coordinator {
namespace {

constexpr size_t kMaxReasonBytes = 1500;

void SetTime(absl::Time time, google::protobuf::Timestamp& out) {
  const timespec parts = absl::ToTimespec(time);
  out.set_seconds(parts.tv_sec);
  out.set_nanos(static_cast<int32_t>(parts.tv_nsec));
}

std::string ReasonText(const std::string& text) {
  return Abridge(Printable(text), kMaxReasonBytes);
}

}  // namespace

Job::Job(store::v1::JobRecord record, worker::v1::ProgressRecord progress_record,
         const Sandbox& sandbox)
    : record_(std::move(record)),
      progress_record_(std::move(progress_record)),
      sandbox_(sandbox),
      crew_(view(), progress_record_) {
  // An earlier release's job lacks the defaults of the keys that came later.
  if (StatusOr<v1::JobSpec> resolved = ResolveSpec(spec()); resolved.ok())
    *job().mutable_spec() = *std::move(resolved);
}

bool Job::ended() const { return HasEnded(view().state()); }
bool Job::stopped() const { return HasStopped(view().state()); }

void Job::Enqueue(Context& context, absl::Duration grace) {
  if (!view().has_submit_time()) SetTime(context.now, *job().mutable_submit_time());
  progress_record_.set_submit_time_nanos(view().submit_time().seconds() * 1'000'000'000 +
                                         view().submit_time().nanos());
  absent_ = {view().workers().begin(), view().workers().end()};
  grace_left_ = grace;
  ListMembers();
  SetState(context, v1::JOB_STATE_QUEUED);
  Advance(context);
}

void Job::SetState(Context& context, v1::JobState state) {
  v1::StateEvent event;
  event.set_state(state);
  Enter(context, event);
}

void Job::Enter(Context& context, const v1::StateEvent& state) {
  if (view().state() == state.state()) return;
  job().set_state(state.state());
  job().set_reason(state.reason());
  job().mutable_progress()->clear_seconds_left();
  v1::Event event;
  *event.mutable_state() = state;
  Note(context, std::move(event));
  Save(context);
}

void Job::End(Context& context, v1::JobState state, const Status& why,
              const v1::Recovery* recovery) {
  if (record_.has_fallback()) {
    const store::v1::Fallback fallback = std::exchange(*record_.mutable_fallback(), {});
    record_.clear_fallback();
    *job().mutable_spec() = fallback.spec();
    if (fallback.goes_on()) {
      Warn(context, "the settings were changed back: " + Message(why),
           v1::WARNING_KIND_COMMAND_FAILED);
      generations_without_a_step_ = 0;
      return ForgetReplicas(context);
    }
  }
  if (record_.has_ending() && crew_.holds_state() && !pending().export_())
    return OnLastSaveFailed(context, why);
  job().mutable_pending()->clear_export_();
  v1::StateEvent& ending = *record_.mutable_ending() = v1::StateEvent();
  ending.set_state(state);
  if (!why.ok()) ending.set_reason(ReasonText(Message(why)));
  if (recovery != nullptr) *ending.mutable_recovery() = *recovery;
  record_.set_ending_invalid(absl::IsInvalidArgument(why));
  generations_without_a_step_ = failed_step_ = 0;
  // A job that succeeds has its weights in the model, even if its last checkpoint failed.
  state == v1::JOB_STATE_SUCCEEDED || !OwesSnapshot() ? ForgetReplicas(context) : Save(context);
}

void Job::OnLastSaveFailed(Context& context, const Status& why) {
  Warn(context, fmt::format("the checkpoint at step {} failed: {}", step(), Message(why)),
       v1::WARNING_KIND_CHECKPOINT_FAILED);
  // A worker that has all of the state can save it alone, with no network.
  std::vector<WorkerId> others;
  bool has_saver = false;
  for (const Crew::Member& member : members()) {
    if (!crew_.IsCurrent(member) || std::exchange(has_saver, true)) others.push_back(member.id);
  }
  if (IsSplit(spec()) || others.empty()) return ForgetReplicas(context);
  Release(context, others);
  generations_without_a_step_ = 0;
}

void Job::Stop(Context& context, const v1::StateEvent& state) {
  job().set_invalid(record_.ending_invalid());
  job().set_cancelling(false);
  job().clear_pending();
  record_.clear_ending();
  record_.clear_ending_invalid();
  record_.clear_doubts_weights();
  if (store::v1::Setbacks& setbacks = *record_.mutable_setbacks(); setbacks.tentative()) {
    setbacks.clear_tentative();
    setbacks.clear_retiring();
    setbacks.clear_keeps_retired();
  }
  absent_.clear();
  job().clear_workers();
  Enter(context, state);
  ForgetReplicas(context);
  ReleaseAll(context);
  context.effects.emplace_back(Retire{folder().staging(), folder().trash()});
  ledger_ = {};
  unfit_.clear();
  rollback_reason_.clear();
  evaluation_limit_.reset();
  generations_without_a_step_ = stalls_ = 0;
}

void Job::Warn(Context& context, const std::string& message, v1::WarningKind kind) {
  v1::Event event;
  event.mutable_warning()->set_message(ReasonText(message));
  if (kind != v1::WARNING_KIND_UNSPECIFIED) event.mutable_warning()->set_kind(kind);
  Note(context, std::move(event));
}

const v1::Event& Job::Note(Context& context, v1::Event event) {
  event.set_index(view().history_size() + 1);
  if (!event.has_time()) SetTime(context.now, *event.mutable_time());
  ShowEvent(event, job());
  return std::get<AppendEvent>(
             context.effects.emplace_back(AppendEvent{view().id(), std::move(event)}))
      .event;
}

void Job::Save(Context& context) {
  if (pending().ByteSizeLong() == 0) job().clear_pending();
  // A second crash must find the workers that the job is still waiting for.
  SaveJob save{record_};
  for (const std::string& name : absent_) save.record.mutable_job()->add_workers(name);
  context.effects.emplace_back(std::move(save));
}

void Job::Mark(Context& context, const worker::v1::TaskId& task) {
  *progress_record_.mutable_written() = task;
  if (training_) *progress_record_.mutable_state() = training_->state();
  context.effects.emplace_back(SaveProgress{view().id(), progress_record_});
}

void Job::ForgetReplicas(Context& context) {
  training_.reset();
  source_.reset();
  failed_step_ = 0;
  awaits_disk_ = owes_expiry_ = false;
  save_delay_ = {};
  passed_check_.reset();
  crew_.Disband();
  progress_record_.clear_update();
  progress_record_.clear_digest();
  progress_record_.clear_events();
  // After every progress record that a worker can have, and before the next generation's first.
  worker::v1::TaskId between = crew_.FirstTaskOf(record_.generation() + 1);
  between.set_sequence(0);
  Mark(context, between);
  Save(context);
}

}  // namespace halfstep::coordinator
