#include "coordinator/job/crew.h"

#include <algorithm>
#include <set>
#include <span>

#include "common/spec/protocol.h"

namespace halfstep::coordinator {
namespace {

worker::v1::Report::ResultCase ResultFor(worker::v1::Plan::TaskCase task) {
  switch (task) {
    case worker::v1::Plan::kForm:
      return worker::v1::Report::kFormed;
    case worker::v1::Plan::kTrain:
      return worker::v1::Report::kTrained;
    case worker::v1::Plan::kEvaluate:
      return worker::v1::Report::kEvaluated;
    case worker::v1::Plan::kCompare:
      return worker::v1::Report::kCompared;
    case worker::v1::Plan::kSample:
      return worker::v1::Report::kGenerated;
    default:
      return worker::v1::Report::kSaved;
  }
}

// Rings then cross the network once for each node. Otherwise the order stays.
void GroupByNode(std::vector<Crew::Member>& members) {
  std::map<std::string, size_t> places;
  std::multimap<size_t, Crew::Member> grouped;
  for (Crew::Member& member : members) {
    const size_t place = places.try_emplace(member.node, places.size()).first->second;
    grouped.emplace(place, std::move(member));
  }
  members.clear();
  for (auto& [place, member] : grouped) members.push_back(std::move(member));
}

// So that their sum over all ranks cannot overflow.
bool HasSoundCounts(const worker::v1::Report& report) {
  const auto are_counts = [](std::initializer_list<int64_t> counts) {
    return std::min(counts) >= 0 && std::max(counts) < int64_t{1} << 50;
  };
  const worker::v1::Scores& scores =
      report.has_trained() ? report.trained().scores() : report.evaluated();
  const worker::v1::Formed& formed = report.formed();
  const auto has_counts = [&](const worker::v1::NgramCounts& ngrams) {
    const auto is_count = [&](int64_t count) { return are_counts({count}); };
    return is_count(ngrams.reference_length()) && std::ranges::all_of(ngrams.matches(), is_count) &&
           std::ranges::all_of(ngrams.totals(), is_count);
  };
  return has_counts(scores.words()) && has_counts(scores.subwords()) &&
         are_counts({formed.sample_tokens(), formed.frozen_parameters(), scores.tokens(),
                     scores.correct(), formed.parameters(), formed.samples(),
                     formed.tokens_per_pass(), formed.checkpoint_bytes()}) &&
         std::ranges::all_of(report.trained().segments(),
                             [&](const worker::v1::SegmentStats& segment) {
                               return are_counts({segment.nonzero(), segment.flushed()});
                             });
}

Status ErrorIn(const worker::v1::Report& report, const worker::v1::Plan& plan) {
  if (report.result_case() == ResultFor(plan.task_case()) && HasSoundCounts(report) &&
      (report.has_digest() || !plan.has_compare()))
    return OkStatus();
  if (report.error().code() == 0) return absl::InternalError("its report does not fit the task");
  return {static_cast<StatusCode>(report.error().code()), report.error().message()};
}

}  // namespace

bool Crew::IsCurrent(const Member& member) const {
  return progress_record_.has_update() &&
         member.weights == WeightVersion::Of(progress_record_.update().task());
}

bool Crew::MissedUpdate(const Member& member) const {
  return progress_record_.update().verdict() == v1::VERDICT_APPLY &&
         member.gradient == WeightVersion::Of(progress_record_.update().task());
}

bool Crew::Covers(bool with_leavers) const {
  std::set<int> parts;
  for (const Member& member : members_) {
    if (!IsCurrent(member) || (member.leaving && !with_leavers)) continue;
    if (member.role.parts() == 1) return true;
    parts.insert(member.role.part());
    if (std::ssize(parts) == member.role.parts()) return true;
  }
  return false;
}

int64_t Crew::seats() const {
  const auto holder =
      std::ranges::find_if(members_, [this](const Member& member) { return IsCurrent(member); });
  // Shards are cut anew only from a checkpoint.
  if (holder != members_.end() && holder->role.sharded && holds_state()) return holder->role.size();
  const int stages = StagesOf(job_.spec());
  return std::ssize(members_) / stages * stages;
}

worker::v1::TaskId Crew::FirstTaskOf(int64_t generation) const {
  worker::v1::TaskId first = task_;
  first.set_generation(generation);
  first.set_sequence(1);
  return first;
}

worker::v1::TaskId Crew::next_task() const {
  worker::v1::TaskId next = task_;
  next.set_sequence(task_.sequence() + 1);
  return next;
}

std::vector<WorkerId> Crew::Ids() const {
  std::vector<WorkerId> ids;
  ids.reserve(ranks_.size());
  for (const Member& member : members_) {
    if (ranks_.contains(member.id)) ids.push_back(member.id);
  }
  return ids;
}

// Members.

void Crew::Add(Member member) {
  members_.push_back(std::move(member));
  changed_ = changed_ || seats() != generation_size();
}

void Crew::MarkLeaving(WorkerId id) {
  if (const auto member = std::ranges::find(members_, id, &Member::id); member != members_.end())
    member->leaving = true;
}

void Crew::Remove(WorkerId id) {
  std::erase_if(members_, [id](const Member& member) { return member.id == id; });
  pulses_.erase(id);
  if (ranks_.erase(id) > 0) Disband();
}

void Crew::Release(Context& context, const std::vector<WorkerId>& ids, int64_t generation) {
  if (ids.empty()) return;
  FlushDecision(context);
  SendRelease(context, ids, generation);
  for (const WorkerId id : ids) Remove(id);
  released_.insert(released_.end(), ids.begin(), ids.end());
}

void Crew::Disband() {
  barrier_.reset();
  changed_ = true;
}

// Tasks.

void Crew::Arrange(int size) {
  const int lanes = size / StagesOf(job_.spec());
  GroupByNode(members_);
  if (!IsSplit(job_.spec())) return;
  std::vector<std::optional<Member>> seated(size);
  std::vector<Member> others;
  for (Member& member : members_) {
    const ParallelRank& role = member.role;
    std::span<std::optional<Member>> places;
    if (IsCurrent(member))
      places =
          std::span(seated).subspan(role.stage * lanes + role.shard(), role.sharded ? 1 : lanes);
    const auto free = std::ranges::find(places, false, &std::optional<Member>::has_value);
    if (free != places.end()) {
      *free = std::move(member);
      continue;
    }
    member.weights = {};
    others.push_back(std::move(member));
  }
  members_.clear();
  auto other = others.begin();
  for (std::optional<Member>& seat : seated)
    members_.push_back(seat ? *std::move(seat) : std::move(*other++));
  std::move(other, others.end(), std::back_inserter(members_));
}

std::map<int, int> Crew::PeerRanks() const {
  std::map<int, int> peers;
  std::set<int> lacking;
  for (const Member& member : std::span(members_).first(ranks_.size())) {
    if (IsCurrent(member)) {
      peers.try_emplace(member.role.stage, member.role.rank());
    } else {
      lacking.insert(member.role.stage);
    }
  }
  std::erase_if(peers, [&](const auto& peer) { return !lacking.contains(peer.first); });
  return peers;
}

void Crew::Form(Context& context, int64_t generation, worker::v1::FormTask form) {
  FlushDecision(context);
  const auto size = static_cast<int>(seats());
  Arrange(size);
  changed_ = false;
  task_.set_generation(generation);
  task_.set_sequence(0);
  ranks_.clear();
  for (int rank = 0; rank < size; ++rank) {
    ranks_[members_[rank].id] = rank;
    members_[rank].role = ParallelRank::Of(job_.spec(), rank, size);
  }
  const std::map<int, int> peers = PeerRanks();
  form.set_size(size);
  worker::v1::Plan plan;
  *plan.mutable_form() = std::move(form);
  OpenBarrier(context.now, plan);
  barrier_->outcome.copies_from_peers = !peers.empty();
  for (Member& member : std::span(members_).first(size)) {
    *outgoing_.mutable_progress_record() = progress_record_;
    *outgoing_.mutable_plan() = plan;
    worker::v1::FormTask& own = *outgoing_.mutable_plan()->mutable_form();
    own.set_rank(member.role.rank());
    own.set_keep_replica(IsCurrent(member));
    if (const auto peer = peers.find(member.role.stage); peer != peers.end())
      own.set_peer_rank(peer->second);
    if (!own.keep_replica()) member.weights = {};
    member.gradient = {};
    Direct(context, {member.id});
  }
  // The others may still be waiting for the generation before, and hold memory for it.
  for (Member& spare : std::span(members_).subspan(size)) {
    spare.gradient = {};
    SendRelease(context, {spare.id}, generation);
  }
}

void Crew::SetCurrent(const std::vector<int>& stale) {
  for (int rank = 0; rank < generation_size(); ++rank)
    members_[rank].weights = WeightVersion::Of(progress_record_.update().task());
  for (const int rank : stale) members_[rank].weights = {};
  changed_ |= !stale.empty();
}

void Crew::Start(Context& context, worker::v1::Plan plan) {
  HS_CHECK(!changed_);
  OpenBarrier(context.now, plan);
  *outgoing_.mutable_plan() = std::move(plan);
  Direct(context, Ids());
}

void Crew::OpenBarrier(absl::Time now, worker::v1::Plan& plan) {
  HS_CHECK(!busy());
  task_ = next_task();
  *plan.mutable_id() = task_;
  // State leaves a replica in these, and is not to spread unless it is good.
  const bool copies = plan.has_form() || plan.has_snapshot() || plan.has_export_();
  plan.set_wants_digest(plan.has_compare() ||
                        (copies && (generation_size() > 1 || progress_record_.has_digest())));
  barrier_ = {{.plan = plan, .reports = std::vector<worker::v1::Report>(ranks_.size())},
              now,
              generation_size()};
  idle_ = {};
}

void Crew::Decide(worker::v1::Decision decision) {
  if (decision.verdict() == v1::VERDICT_APPLY) SetCurrent({});
  *outgoing_.mutable_decision() = std::move(decision);
  *outgoing_.mutable_progress_record() = progress_record_;
}

void Crew::FlushDecision(Context& context) {
  if (outgoing_.has_decision()) Direct(context, Ids());
}

void Crew::CatchUp(Context& context) {
  for (Member& member : members_) {
    if (!MissedUpdate(member)) continue;
    member.weights = std::exchange(member.gradient, {});
    *outgoing_.mutable_decision() = progress_record_.update();
    *outgoing_.mutable_progress_record() = progress_record_;
    Direct(context, {member.id});
  }
}

void Crew::Direct(Context& context, std::vector<WorkerId> to) {
  Send send{.to = std::move(to)};
  send.message.mutable_directive()->Swap(&outgoing_);
  context.effects.emplace_back(std::move(send));
}

void Crew::SendRelease(Context& context, std::vector<WorkerId> to, int64_t generation) {
  outgoing_.set_release(task_.job_id());
  outgoing_.set_released_generation(generation);
  Direct(context, std::move(to));
}

std::optional<Crew::Outcome> Crew::OnReport(absl::Time now, WorkerId from,
                                            worker::v1::Report report) {
  const auto rank = ranks_.find(from);
  if (!barrier_ || rank == ranks_.end() || !SameTask(report.task(), task_)) return std::nullopt;
  Outcome& outcome = barrier_->outcome;
  worker::v1::Report& slot = outcome.reports[rank->second];
  if (slot.has_task()) return std::nullopt;
  slot = std::move(report);
  idle_ = {};

  Status error = ErrorIn(slot, outcome.plan);
  if (!error.ok() && !absl::IsInvalidArgument(error) && !absl::IsDataLoss(error)) {
    error = Annotate(error, fmt::format("worker {}", members_[rank->second].name));
  }
  if (outcome.error.ok()) outcome.error_rank = rank->second;
  outcome.error.Update(error);
  // After an error the others may be waiting for this rank, and need new connections. Those who
  // write files never are, and the generation goes on afterwards.
  const bool cut_short = !error.ok() && !outcome.plan.has_snapshot() && !outcome.plan.has_export_();
  if (--barrier_->missing > 0 && !cut_short) return std::nullopt;
  changed_ |= cut_short;
  outcome.elapsed = now - barrier_->start;
  return std::move(std::exchange(barrier_, std::nullopt)->outcome);
}

void Crew::OnHeartbeat(WorkerId from, const worker::v1::Heartbeat& heartbeat) {
  Pulse& pulse = pulses_[from];
  if (pulse.activity != heartbeat.activity()) idle_ = {};
  pulse = {heartbeat.activity(), heartbeat.waiting()};
}

std::vector<Crew::Member> Crew::Stragglers() const {
  std::vector<Member> stragglers;
  for (int rank = 0; barrier_ && rank < generation_size(); ++rank) {
    const auto pulse = pulses_.find(members_[rank].id);
    if (!barrier_->outcome.reports[rank].has_task() &&
        (pulse == pulses_.end() || !pulse->second.waiting))
      stragglers.push_back(members_[rank]);
  }
  return stragglers;
}

void Crew::Relay(Context& context, WorkerId from, const worker::v1::RendezvousEntry& entry) const {
  if (!barrier_ || !ranks_.contains(from) || !BelongsTo(entry, task_)) return;
  Send send{.to = Ids()};
  std::erase(send.to, from);
  *send.message.mutable_rendezvous() = entry;
  context.effects.emplace_back(std::move(send));
}

}  // namespace halfstep::coordinator
