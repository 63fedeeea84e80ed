#include "coordinator/job/membership.h"

#include <algorithm>
#include <span>
#include <utility>

namespace halfstep::coordinator {
namespace {

// Rings then cross the network once for each node. Otherwise the order stays.
void GroupByNode(std::vector<Member>& members) {
  std::map<std::string, size_t> places;
  std::multimap<size_t, Member> grouped;
  for (Member& member : members) {
    const size_t place = places.try_emplace(member.node, places.size()).first->second;
    grouped.emplace(place, std::move(member));
  }
  members.clear();
  for (auto& [place, member] : grouped) members.push_back(std::move(member));
}

}  // namespace

void Membership::WriteTo(store::v1::JobRecord& record) const {
  record.set_generation(generation_);
  record.set_size(peak_size_);
  record.mutable_job()->clear_workers();
  for (const Member& member : members_) record.mutable_job()->add_workers(member.name);
}

Status Membership::CheckInvariants() const {
  std::set<WorkerId> ids;
  for (const Member& member : members_) {
    if (!ids.insert(member.id).second) return absl::InternalError("a worker is a member twice");
  }
  for (int rank = 0; state_ != State::kStale && rank < ranks(); ++rank) {
    if (RankOf(members_[rank].id) != rank || members_[rank].parallel.rank() != rank)
      return absl::InternalError("the members are not in the order of their ranks");
  }
  return OkStatus();
}

std::optional<int> Membership::RankOf(WorkerId id) const {
  const auto rank = ranks_.find(id);
  return rank == ranks_.end() ? std::nullopt : std::optional(rank->second);
}

std::vector<WorkerId> Membership::RankedIds() const {
  std::vector<WorkerId> ids;
  ids.reserve(ranks_.size());
  for (const Member& member : members_) {
    if (ranks_.contains(member.id)) ids.push_back(member.id);
  }
  return ids;
}

bool Membership::HoldsState(const WeightVersion& current, bool with_leavers) const {
  std::set<int> parts;
  for (const Member& member : members_) {
    if (!member.Has(current) || (member.leaving && !with_leavers)) continue;
    if (member.parallel.parts() == 1) return true;
    parts.insert(member.parallel.part());
    if (std::ssize(parts) == member.parallel.parts()) return true;
  }
  return false;
}

int Membership::NextSize(const v1::JobSpec& spec, const WeightVersion& current) const {
  const auto holder =
      std::ranges::find_if(members_, [&](const Member& member) { return member.Has(current); });
  // Shards are cut anew only from a checkpoint.
  if (holder != members_.end() && holder->parallel.sharded && HoldsState(current))
    return holder->parallel.size();
  return static_cast<int>(members_.size()) / StagesOf(spec) * StagesOf(spec);
}

void Membership::Add(Member member, const v1::JobSpec& spec, const WeightVersion& current) {
  members_.push_back(std::move(member));
  peak_size_ = std::max(peak_size_, static_cast<int32_t>(members_.size()));
  if (state_ != State::kStale && NextSize(spec, current) != ranks()) EndGeneration();
}

void Membership::MarkLeaving(WorkerId id) {
  if (const auto member = std::ranges::find(members_, id, &Member::id); member != members_.end())
    member->leaving = true;
}

bool Membership::Remove(WorkerId id) {
  std::erase_if(members_, [id](const Member& member) { return member.id == id; });
  if (ranks_.erase(id) == 0) return false;
  EndGeneration();
  return true;
}

void Membership::ForgetPast(bool with_size) {
  unfit_.clear();
  if (with_size) peak_size_ = 0;
}

void Membership::Arrange(const v1::JobSpec& spec, const WeightVersion& current, int size) {
  GroupByNode(members_);
  if (!IsSplit(spec)) return;
  const int dp_size = size / StagesOf(spec);
  std::vector<std::optional<Member>> ranked(size);
  std::vector<Member> others;
  for (Member& member : members_) {
    const ParallelRank& was = member.parallel;
    std::span<std::optional<Member>> places;
    if (member.Has(current))
      places =
          std::span(ranked).subspan(was.stage * dp_size + was.shard(), was.sharded ? 1 : dp_size);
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
  for (std::optional<Member>& place : ranked)
    members_.push_back(place ? *std::move(place) : std::move(*other++));
  std::move(other, others.end(), std::back_inserter(members_));
}

std::map<int, int> Membership::DealRanks(const v1::JobSpec& spec, const WeightVersion& current) {
  const int size = NextSize(spec, current);
  Arrange(spec, current, size);
  state_ = State::kForming;
  ranks_.clear();
  std::map<int, int> sources;
  std::set<int> lacking;
  for (int rank = 0; rank < size; ++rank) {
    Member& member = members_[rank];
    ranks_[member.id] = rank;
    member.parallel = ParallelRank::Of(spec, rank, size);
    if (member.Has(current)) {
      sources.try_emplace(member.parallel.stage, rank);
    } else {
      lacking.insert(member.parallel.stage);
      member.weights = {};
    }
  }
  for (Member& member : members_) member.gradient = {};
  std::erase_if(sources, [&](const auto& source) { return !lacking.contains(source.first); });
  return sources;
}

void Membership::SetCurrent(const WeightVersion& current, const std::vector<int>& stale) {
  for (int rank = 0; rank < ranks(); ++rank) members_[rank].weights = current;
  for (const int rank : stale) members_[rank].weights = {};
  if (state_ == State::kForming) state_ = State::kFormed;
  if (!stale.empty()) EndGeneration();
}

std::vector<WorkerId> Membership::CatchUp(const WeightVersion& applied) {
  std::vector<WorkerId> behind;
  for (Member& member : members_) {
    if (member.gradient != applied) continue;
    member.weights = std::exchange(member.gradient, {});
    behind.push_back(member.id);
  }
  return behind;
}

}  // namespace halfstep::coordinator
