#include "worker/agent/session.h"

#include <algorithm>

#include "common/spec/protocol.h"

namespace halfstep::protocol {

std::vector<Effect> Session::OnDirective(const worker::v1::Directive& directive) {
  std::vector<Effect> effects;
  if (holds_gradient_ && directive.has_decision() &&
      SameTask(directive.decision().task(), *task_)) {
    holds_gradient_ = false;
    effects.emplace_back(Settle{directive.decision()});
    progress_record_ = directive.progress_record();
  }
  if (directive.has_release()) {
    int64_t& released = released_[directive.release()];
    released = std::max(released, directive.released_generation());
    if (task_ && WasReleased(*task_)) effects.emplace_back(Forget());
  }
  if (!directive.has_plan()) return effects;
  const worker::v1::Plan& plan = directive.plan();
  if (report_ && SameTask(plan.id(), report_->task())) {
    effects.emplace_back(Reply{*report_});
  } else if (Follows(plan)) {
    task_ = plan.id();
    report_.reset();
    holds_gradient_ = false;
    if (plan.has_form()) {
      promised_ = directive.progress_record();
      rank_ = plan.form().rank();
      size_ = plan.form().size();
      shards_ = plan.form().shards();
      progress_record_ = plan.form().keep_replica() ? promised_ : std::nullopt;
    }
    effects.emplace_back(Run{plan});
  }
  return effects;
}

bool Session::WasReleased(const worker::v1::TaskId& task) const {
  const auto released = released_.find(task.job_id());
  return released != released_.end() && task.generation() <= released->second;
}

Drop Session::Forget() {
  task_.reset();
  report_.reset();
  holds_gradient_ = false;
  progress_record_.reset();
  return {};
}

bool Session::Follows(const worker::v1::Plan& plan) const {
  const worker::v1::TaskId& id = plan.id();
  if (!task_) return (plan.has_form() || plan.has_probe()) && !WasReleased(id);
  if (id.job_id() != task_->job_id()) return false;
  if (plan.has_form()) return id.generation() > task_->generation();
  return report_ && !holds_gradient_ && id.generation() == task_->generation() &&
         id.sequence() == task_->sequence() + 1;
}

std::vector<Effect> Session::OnFinished(worker::v1::Report report) {
  if (!IsRunning(report.task())) return {};
  holds_gradient_ = report.has_trained();
  if (report.has_formed()) progress_record_ = promised_;
  report_ = report;
  return {Reply{std::move(report)}};
}

std::optional<worker::v1::RejoinInfo> Session::rejoin_info() const {
  if (!progress_record_) return std::nullopt;
  worker::v1::RejoinInfo rejoin_info;
  *rejoin_info.mutable_task() = *task_;
  *rejoin_info.mutable_progress_record() = *progress_record_;
  rejoin_info.set_holds_gradient(holds_gradient_);
  rejoin_info.set_rank(rank_);
  rejoin_info.set_size(size_);
  *rejoin_info.mutable_shards() = shards_;
  return rejoin_info;
}

std::vector<Effect> Session::OnDisconnected() {
  released_.clear();  // The next coordinator may have other jobs by these ids.
  if (progress_record_) return {Leave{}};
  return {Forget()};
}

bool Session::IsRunning(const worker::v1::TaskId& task) const {
  return task_ && SameTask(task, *task_);
}

bool Session::Wants(const worker::v1::RendezvousEntry& entry) const {
  return task_ && BelongsTo(entry, *task_);
}

}  // namespace halfstep::protocol
