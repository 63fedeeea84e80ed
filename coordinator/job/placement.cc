#include "coordinator/job/placement.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <span>

namespace halfstep::coordinator {
namespace {

// The members that are to hold one part of the state, by their indices.
struct Holders {
  std::vector<size_t> members;
  size_t quota = 0;
};

// Nodes come in the order of their first members. Otherwise the order stays.
void GroupByNode(std::vector<Member>& members) {
  std::map<std::string, size_t> places;
  for (const Member& member : members) places.try_emplace(member.node, places.size());
  std::ranges::stable_sort(members, {},
                           [&](const Member& member) { return places.at(member.node); });
}

// Workers that do not divide evenly stay with the shards that have the most already.
void SetQuotas(std::span<Holders> shards, size_t workers) {
  std::vector<size_t> order(shards.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t shard) { return shards[shard].members.size(); });
  for (size_t i = 0; i < order.size(); ++i) {
    Holders& holders = shards[order[i]];
    holders.quota = workers / shards.size() + (i < workers % shards.size() ? 1 : 0);
    holders.members.resize(std::min(holders.members.size(), holders.quota));
  }
}

// The shard with room that is not on `node` yet and has the fewest holders. Null if all are full.
Holders* NeediestShard(std::span<Holders> shards, std::span<const Member> members,
                       const std::string& node) {
  const auto is_there = [&](size_t index) { return members[index].node == node; };
  Holders& best = *std::ranges::min_element(shards, {}, [&](const Holders& holders) {
    return std::tuple(holders.members.size() == holders.quota,
                      shards.size() > 1 && std::ranges::any_of(holders.members, is_there),
                      holders.members.size());
  });
  return best.members.size() < best.quota ? &best : nullptr;
}

}  // namespace

void PlaceMembers(std::vector<Member>& members, const ParallelRank& layout,
                  const WeightVersion& current) {
  GroupByNode(members);
  std::vector<Holders> parts(layout.parts());
  for (const bool leaving : {false, true}) {
    for (size_t i = 0; i < members.size(); ++i) {
      const Member& member = members[i];
      if (member.Has(current) && member.leaving == leaving &&
          member.parallel.parts() == layout.parts())
        parts[member.parallel.part()].members.push_back(i);
    }
  }
  const auto shards_of = [&](int stage) {
    return std::span(parts).subspan(static_cast<size_t>(stage) * layout.shards, layout.shards);
  };
  for (int stage = 0; stage < layout.stages; ++stage) SetQuotas(shards_of(stage), layout.dp_size);
  std::set<size_t> keepers;
  for (const Holders& part : parts) keepers.insert(part.members.begin(), part.members.end());

  std::vector<size_t> spares;
  for (size_t i = 0, stage = 0; i < members.size(); ++i) {
    if (keepers.contains(i)) continue;
    members[i].weights = {};
    Holders* shard = nullptr;
    while (std::cmp_less(stage, layout.stages) &&
           (shard = NeediestShard(shards_of(static_cast<int>(stage)), members, members[i].node)) ==
               nullptr)
      ++stage;
    (shard != nullptr ? shard->members : spares).push_back(i);
  }

  std::vector<Member> placed;
  for (ParallelRank place = layout; place.stage < layout.stages; ++place.stage) {
    std::map<size_t, int> shards;  // By member.
    for (int shard = 0; shard < layout.shards; ++shard) {
      for (const size_t index : shards_of(place.stage)[shard].members) shards[index] = shard;
    }
    for (place.dp_rank = 0; const auto& [index, shard] : shards) {
      place.shard = shard;
      placed.emplace_back(std::move(members[index])).parallel = place;
      ++place.dp_rank;
    }
  }
  for (const size_t index : spares) placed.push_back(std::move(members[index]));
  members = std::move(placed);
}

}  // namespace halfstep::coordinator
