#include "coordinator/job/membership.h"

#include <algorithm>
#include <span>
#include <utility>

#include "common/arithmetic.h"
#include "coordinator/job/placement.h"

namespace halfstep::coordinator {
namespace {

// Up to this many members, a generation is cheap enough to form after each one's coming or going.
constexpr size_t kFewMembers = 64;
constexpr int kMaxSettlingTicks = 8;

}  // namespace

void Membership::WriteTo(store::v1::JobRecord& record) const {
  record.set_generation(generation_);
  record.set_size(peak_size_);
  record.set_fewest_shards(fewest_shards_);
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
  int shards = 0;
  for (const Member& member : members_) {
    if (!member.Has(current)) continue;
    // One version has one cut, whatever a worker that reconnects may claim.
    if (shards == 0) shards = member.parallel.shards;
    if (member.parallel.shards != shards || (member.leaving && !with_leavers)) continue;
    if (member.parallel.parts() == 1) return true;
    parts.insert(member.parallel.part());
    if (std::ssize(parts) == member.parallel.parts()) return true;
  }
  return false;
}

int Membership::HeldShards(const WeightVersion& current) const {
  const auto holder =
      std::ranges::find_if(members_, [&](const Member& member) { return member.Has(current); });
  return HoldsState(current) ? holder->parallel.shards : 0;
}

int Membership::WantedShards(const v1::JobSpec& spec) const {
  const auto stayers = static_cast<int>(std::ranges::count(members_, false, &Member::leaving));
  return ShardsFor(spec, stayers / StagesOf(spec), peak_size_ / StagesOf(spec), fewest_shards_);
}

int Membership::NextSize(const v1::JobSpec& spec, const WeightVersion& current) const {
  const int stages = StagesOf(spec);
  const int most = static_cast<int>(members_.size()) / stages * stages;
  if (!spec.workers().shard_optimizer()) return most;
  const int held = HeldShards(current);
  if (held == 0 || held == WantedShards(spec)) return most;
  // The shards are about to be cut anew from a checkpoint, so newcomers have nothing to copy yet.
  const int64_t holders =
      std::ranges::count_if(members_, [&](const Member& member) { return member.Has(current); });
  return std::min(most, std::max(spec.workers().min(), static_cast<int>(RoundUp(holders, stages))));
}

void Membership::NoteComingOrGoing() {
  changed_since_tick_ = true;
  if (!settling() && members_.size() > kFewMembers) settling_ticks_ = kMaxSettlingTicks;
}

void Membership::OnTick() {
  settling_ticks_ =
      std::exchange(changed_since_tick_, false) ? std::max(0, settling_ticks_ - 1) : 0;
}

void Membership::Add(Member member, const v1::JobSpec& spec, const WeightVersion& current) {
  members_.push_back(std::move(member));
  NoteComingOrGoing();
  peak_size_ = std::max(peak_size_, static_cast<int32_t>(members_.size()));
  if (state_ != State::kStale && NextSize(spec, current) != ranks()) EndGeneration();
}

void Membership::MarkLeaving(WorkerId id) {
  if (const auto member = std::ranges::find(members_, id, &Member::id); member != members_.end())
    member->leaving = true;
}

bool Membership::Remove(WorkerId id) {
  std::erase_if(members_, [id](const Member& member) { return member.id == id; });
  NoteComingOrGoing();
  if (ranks_.erase(id) == 0) return false;
  EndGeneration();
  return true;
}

void Membership::ForgetPast(bool with_size) {
  unfit_.clear();
  ForgetMemory();
  if (with_size) peak_size_ = 0;
}

std::map<int, int> Membership::DealRanks(const v1::JobSpec& spec, const WeightVersion& current) {
  const int size = NextSize(spec, current);
  ParallelRank layout = ParallelRank::Of(spec, 0, size, HeldShards(current));
  if (layout.shards == 0)
    layout.shards = ShardsFor(spec, layout.dp_size, peak_size_ / layout.stages, fewest_shards_);
  PlaceMembers(members_, layout, current);
  state_ = State::kForming;
  ranks_.clear();
  std::map<int, int> sources;
  std::set<int> lacking;
  for (int rank = 0; rank < size; ++rank) {
    const Member& member = members_[rank];
    ranks_[member.id] = rank;
    if (member.Has(current)) {
      sources.try_emplace(member.parallel.part(), rank);
    } else {
      lacking.insert(member.parallel.part());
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
