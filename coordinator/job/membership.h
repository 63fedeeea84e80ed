#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "coordinator/job/member.h"

namespace halfstep::coordinator {

// Owns a job's workers, their ranks, the weights that each has, and the number of the generation.
// Which weights are `current` is the Progress's to say, so the calls that need that are told.
//
//   Stale -> Forming -> Formed, and back to Stale whenever the set of ranks must change
//
// Invariants: no worker is a member twice. Unless the generation is stale, the first members are
// its ranks, in order. The generation's number never falls.
class Membership {
 public:
  enum class State : uint8_t {
    kStale,    // A new generation must form before any other task.
    kForming,  // Ranks are dealt, and the FormTask is under way.
    kFormed,
  };

  // Takes its part of a stored or a new record. It has no members yet.
  explicit Membership(const store::v1::JobRecord& record)
      : generation_(record.generation()),
        peak_size_(record.size()),
        fewest_shards_(record.fewest_shards()) {}
  // Overwrites its part of `record`.
  void WriteTo(store::v1::JobRecord& record) const;
  // An error that names the invariant, if one is broken.
  Status CheckInvariants() const;

  State state() const { return state_; }
  // The highest generation that was ever announced.
  int64_t generation() const { return generation_; }
  // The most members that the job has had since it was submitted or resumed.
  int32_t peak_size() const { return peak_size_; }
  // By rank, followed by those who have none: they joined since the generation formed, or are too
  // few for a pipeline, or wait for the shards to be cut anew.
  const std::vector<Member>& members() const { return members_; }
  // How many of the generation's ranks are still members.
  int ranks() const { return static_cast<int>(ranks_.size()); }
  // None for a worker that is not in the generation.
  std::optional<int> RankOf(WorkerId id) const;
  // The workers of the generation, by rank.
  std::vector<WorkerId> RankedIds() const;
  // Whether each part of the `current` state is with a member. Those that are leaving count only
  // `with_leavers`.
  bool HoldsState(const WeightVersion& current, bool with_leavers = true) const;
  // The number of shards that the `current` state is in, or 0 if members lack a part of it.
  int HeldShards(const WeightVersion& current) const;
  // The number of shards that would suit the members that are staying.
  int WantedShards(const v1::JobSpec& spec) const;
  // Whether many workers are coming or going at once. A generation for each of them would cost
  // messages by the square of their number.
  bool settling() const { return settling_ticks_ > 0; }
  // How many ranks a new generation would have.
  int NextSize(const v1::JobSpec& spec, const WeightVersion& current) const;
  // The workers that are not to be offered to the job again.
  const std::set<WorkerId>& unfit() const { return unfit_; }

  // Takes a worker in. The generation is stale if it could now have another size.
  void Add(Member member, const v1::JobSpec& spec, const WeightVersion& current);
  // Notes that a worker is to go. One that is not a member is ignored.
  void MarkLeaving(WorkerId id);
  // Notes that a worker cannot load the job, or has miscalculated.
  void MarkUnfit(WorkerId id) { unfit_.insert(id); }
  // Takes a worker out. Returns whether it had a rank, in which case the generation is stale.
  bool Remove(WorkerId id);
  // Forgets what was learnt of workers, as the job is resumed or stops.
  void ForgetPast(bool with_size);
  // Notes that a worker has no room for the state in fewer than `shards`.
  void RequireShards(int shards) { fewest_shards_ = std::max(fewest_shards_, shards); }
  // Forgets that, since the job's settings have changed.
  void ForgetMemory() { fewest_shards_ = 0; }
  // Ends the settling after a tick in which no worker came or went, or after a few in any case.
  void OnTick();

  // Makes the generation stale.
  void EndGeneration() { state_ = State::kStale; }
  // Takes the next number for a generation.
  void BeginGeneration() { ++generation_; }
  // Deals the new generation's ranks, each holder of the `current` weights to its own stage and
  // shard. Returns, for each part of the state in which some rank must copy the state, the rank
  // that it copies from.
  std::map<int, int> DealRanks(const v1::JobSpec& spec, const WeightVersion& current);
  // Notes that all ranks but the `stale` ones have the `current` weights. The generation is then
  // formed, unless some are stale.
  void SetCurrent(const WeightVersion& current, const std::vector<int>& stale = {});
  // Returns the members that hold the gradient of the `applied` attempt, and counts them as
  // updated.
  std::vector<WorkerId> CatchUp(const WeightVersion& applied);

 private:
  void NoteComingOrGoing();

  State state_ = State::kStale;
  int64_t generation_;
  int32_t peak_size_;
  int32_t fewest_shards_;
  int settling_ticks_ = 0;  // The most that are left.
  bool changed_since_tick_ = false;
  std::vector<Member> members_;
  std::unordered_map<WorkerId, int> ranks_;
  std::set<WorkerId> unfit_;
};

}  // namespace halfstep::coordinator
