// How workers come to a Job, come back to it, and go.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "common/spec/protocol.h"
#include "common/text.h"
#include "coordinator/job/job.h"

namespace halfstep::coordinator {
namespace {

constexpr size_t kMaxNamesListed = 8;

std::string NamesText(const std::vector<std::string>& names) {
  const size_t shown = std::min(names.size(), kMaxNamesListed);
  return fmt::format("{}{}", fmt::join(std::span(names).first(shown), ", "),
                     shown < names.size() ? fmt::format(" and {} more", names.size() - shown) : "");
}

}  // namespace

// Coming.

void Job::AddWorkers(Context& context, std::vector<Crew::Member> workers) {
  for (Crew::Member& worker : workers) crew_.Add(std::move(worker));
  ListMembers();
  Advance(context);
}

bool Job::IsGenuine(const worker::v1::ProgressRecord& progress_record) const {
  const WeightVersion written = WeightVersion::Of(progress_record.written());
  const WeightVersion weights = WeightVersion::Of(progress_record.update().task());
  return progress_record.submit_time_nanos() == progress_record_.submit_time_nanos() &&
         written.generation <= record_.generation() && weights.After({}) &&
         !weights.After(written) && IsSound(progress_record.state()) &&
         progress_record.state().has_wire_scaler();
}

bool Job::Readmit(Context& context, Crew::Member member,
                  const worker::v1::RejoinInfo& rejoin_info) {
  const worker::v1::ProgressRecord& theirs = rejoin_info.progress_record();
  if (stopped() || !IsGenuine(theirs)) return false;
  if (IsSplit(spec())) {
    if (rejoin_info.rank() < 0 || rejoin_info.rank() >= rejoin_info.size() ||
        rejoin_info.size() > kMaxWorkers || rejoin_info.size() % StagesOf(spec()) != 0)
      return false;
    member.role = ParallelRank::Of(spec(), rejoin_info.rank(), rejoin_info.size());
  }
  // Only an earlier coordinator can have written one that we have not seen.
  const bool ahead =
      !crew_.has_formed() &&
      WeightVersion::Of(theirs.written()).After(WeightVersion::Of(progress_record_.written()));
  if (ahead) Adopt(context, theirs);
  member.weights = WeightVersion::Of(theirs.update().task());
  if (rejoin_info.holds_gradient()) member.gradient = WeightVersion::Of(rejoin_info.task());
  const auto absent = absent_.find(member.name);
  const bool useful = crew_.IsCurrent(member) || crew_.MissedUpdate(member);
  if (absent != absent_.end()) {
    absent_.erase(absent);
  } else if (!ahead && (!useful || std::ssize(members()) >= spec().workers().max())) {
    return false;
  }
  crew_.Add(std::move(member));
  crew_.CatchUp(context);
  if (crew_.holds_state()) grace_left_ = std::min(grace_left_, kRedialGrace);
  AddWorkers(context, {});
  return true;
}

void Job::Adopt(Context& context, const worker::v1::ProgressRecord& progress_record) {
  training_.reset();
  progress_record_ = progress_record;
  Mark(context, progress_record.written());
  if (progress_record.events().empty()) return;
  const int64_t attempt = progress_record.events(0).attempt().attempt();
  const int64_t known = view().progress().attempt();
  if (attempt <= known || attempt != progress_record.state().attempt()) return;
  if (attempt > known + 1) {
    Warn(context, fmt::format("attempts {} to {} stand, but their lines were not on disk when the "
                              "coordinator stopped",
                              known + 1, attempt - 1));
  }
  Note(context, progress_record.events(0));
  if (progress_record.events_size() > 1 && progress_record.events(1).has_statistics())
    Note(context, progress_record.events(1));
}

void Job::StopAwaiting(Context& context, const std::string& name) {
  const auto absent = absent_.find(name);
  if (absent == absent_.end()) return;
  absent_.erase(absent);
  Advance(context);
}

// Going.

void Job::LetGo(Context& context, const std::vector<WorkerId>& workers) {
  for (const WorkerId worker : workers) crew_.MarkLeaving(worker);
  Advance(context);
}

bool Job::ReleaseLeavers(Context& context) {
  const bool handed_over = crew_.stayers_hold_state();
  const bool any_stay = !std::ranges::all_of(members(), &Crew::Member::leaving);
  // The last holders pass the weights on to those who stay, or else to a checkpoint.
  const bool holders_may_go = handed_over || !crew_.holds_state() || (!any_stay && !OwesFiles());
  std::vector<WorkerId> leavers;
  for (const Crew::Member& member : members()) {
    if (member.leaving && (holders_may_go || !crew_.IsCurrent(member)) &&
        !(draft_ && draft_->writers().contains(member.id)))
      leavers.push_back(member.id);
  }
  // A corrupt replica would take the evidence with it, and leave its gradients.
  const bool compares =
      !leavers.empty() && handed_over && CanCompare() && !progress_record_.has_digest();
  compares ? StartComparison(context) : Release(context, leavers);
  return compares;
}

void Job::Release(Context& context, const std::vector<WorkerId>& workers) {
  if (workers.empty()) return;
  crew_.Release(context, workers, record_.generation());
  ListMembers();
}

void Job::ReleaseAll(Context& context) {
  std::vector<WorkerId> all(members().size());
  std::ranges::transform(members(), all.begin(), &Crew::Member::id);
  Release(context, all);
}

void Job::TurnAway(Context& context, int rank, const Status& why) {
  const Crew::Member member = members()[rank];
  Warn(context, fmt::format("worker {} cannot join: {}", member.name, Message(why)));
  unfit_.insert(member.id);
  Release(context, {member.id});
}

void Job::OnWorkerLost(Context& context, WorkerId worker, const std::string& name,
                       const Status& why) {
  const bool held_state = crew_.holds_state();
  const bool held_weights = std::ranges::any_of(members(), [&](const Crew::Member& member) {
    return member.id == worker && crew_.IsCurrent(member);
  });
  crew_.Remove(worker);
  ListMembers();
  // Its gradients are in the weights that the others go on with.
  const bool unchecked = held_weights && crew_.holds_state() && step() > compared_step_;
  Warn(context,
       fmt::format("lost worker {}{}{}", name, why.ok() ? "" : ": " + Message(why),
                   unchecked ? fmt::format("; its replica could not be checked after step {}",
                                           compared_step_)
                             : ""),
       v1::WARNING_KIND_LOST_WORKER);
  if (draft_ && draft_->writers().contains(worker)) AbandonDraft(context);
  // It may have lost no more than its stream.
  if (held_state && !crew_.holds_state() && step() > saved_step()) {
    if (IsSplit(spec()))
      rollback_reason_ = fmt::format("worker {} had the only copy of its part of the state", name);
    absent_.insert(name);
    grace_left_ = std::max(grace_left_, kRedialGrace);
  }
  Advance(context);
}

// Time.

std::vector<WorkerId> Job::OnTick(Context& context, absl::Duration elapsed) {
  if (stopped()) return {};
  grace_left_ = std::max(grace_left_ - elapsed, absl::ZeroDuration());
  save_delay_ = std::max(save_delay_ - elapsed, absl::ZeroDuration());
  if (grace_left_ == absl::ZeroDuration()) absent_.clear();
  if (awaits_workers())
    ExplainWait(
        fmt::format("waiting for {} to come back", NamesText({absent_.begin(), absent_.end()})));
  // Each stall doubles the patience, so that a task which is merely slow ends in time.
  const absl::Duration idle = crew_.Pass(elapsed);
  std::vector<WorkerId> stragglers;
  if (idle > absl::Seconds(std::ldexp(spec().workers().stall_seconds(), stalls_)))
    stragglers = OnStall(context, idle);
  if (stragglers.empty()) Advance(context);
  return stragglers;
}

std::vector<WorkerId> Job::OnStall(Context& context, absl::Duration idle) {
  const std::string time = FormatSeconds(absl::ToDoubleSeconds(idle));
  std::vector<std::string> names;
  if (!crew_.busy()) {
    if (!draft_ || draft_->writers().empty()) return {};
    for (const auto& [id, name] : draft_->writers()) names.push_back(name);
    OnCheckpointEnded(context, Error(StatusCode::kDeadlineExceeded, "{} wrote nothing for {}",
                                     NamesText(names), time));
    return {};
  }
  std::vector<WorkerId> stragglers;
  for (const Crew::Member& member : crew_.Stragglers()) {
    stragglers.push_back(member.id);
    names.push_back(member.name);
  }
  Warn(
      context,
      fmt::format("no progress for {} (workers.stall_seconds); {}", time,
                  names.empty() ? "the workers are all waiting for each other, so check the network"
                                : "waiting for " + NamesText(names)),
      v1::WARNING_KIND_STALL);
  // On GPUs a rank cannot tell waiting from working. A new generation frees those that only wait.
  if (++stalls_ == 1 && std::ssize(stragglers) == crew_.generation_size()) stragglers.clear();
  if (stragglers.empty()) crew_.Disband();
  return stragglers;
}

void Job::ListMembers() {
  job().clear_workers();
  for (const Crew::Member& member : members()) job().add_workers(member.name);
  record_.set_size(std::max(record_.size(), static_cast<int32_t>(members().size())));
}

}  // namespace halfstep::coordinator
