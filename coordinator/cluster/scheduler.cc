#include "coordinator/cluster/scheduler.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <tuple>

namespace halfstep::coordinator {
namespace {

// A worker that is not free yet.
struct Offer {
  WorkerSlot seat;
  Claim* donor = nullptr;  // Unless it is on its way already.
};

int64_t SizeOf(const Claim& claim) { return std::ssize(claim.held) + std::ssize(claim.gains); }

bool Suits(const WorkerSlot& seat, const Claim& claim) {
  return claim.kind.value_or(seat.kind) == seat.kind &&
         (claim.unfit == nullptr || !claim.unfit->contains(seat.id));
}

class FreeSeats {
 public:
  explicit FreeSeats(const std::vector<WorkerSlot>& seats) {
    for (const WorkerSlot& seat : seats) by_node_[seat.node].push_back(seat);
  }

  bool empty() const { return by_node_.empty(); }
  auto all() const { return by_node_ | std::views::values | std::views::join; }

  // From a node that the claim is on; or else the smallest with all that it wants; or else the
  // largest.
  std::optional<WorkerId> Take(const Claim& claim) {
    const auto suits = [&](const WorkerSlot& seat) { return Suits(seat, claim); };
    const auto [entry, is_new] = nodes_of_.try_emplace(&claim);
    std::set<std::string_view>& own = entry->second;
    for (size_t i = 0; is_new && i < claim.held.size(); ++i) own.insert(claim.held[i].node);
    const auto best = std::ranges::max_element(by_node_, {}, [&](const auto& node) {
      const int64_t count = std::ranges::count_if(node.second, suits);
      const bool fits = count >= claim.most - SizeOf(claim);
      return std::tuple(count > 0, own.contains(node.first), fits, fits ? -count : count);
    });
    if (best == by_node_.end()) return std::nullopt;
    const auto seat = std::ranges::find_if(best->second, suits);
    if (seat == best->second.end()) return std::nullopt;
    const WorkerId id = seat->id;
    own.insert(best->first);
    best->second.erase(seat);
    if (best->second.empty()) by_node_.erase(best);
    return id;
  }

 private:
  std::map<std::string_view, std::vector<WorkerSlot>> by_node_;
  std::map<const Claim*, std::set<std::string_view>> nodes_of_;
};

void MeetLeast(Claim& claim, FreeSeats& free, std::vector<Offer>& offers) {
  int64_t needed = claim.least - SizeOf(claim);
  if (needed <= 0) return;
  std::map<std::string_view, std::pair<int64_t, int64_t>> supply;  // Free, and on offer.
  for (const WorkerSlot& seat : free.all()) supply[seat.kind].first += Suits(seat, claim) ? 1 : 0;
  for (const Offer& offer : offers)
    supply[offer.seat.kind].second += Suits(offer.seat, claim) ? 1 : 0;
  const auto is_enough = [&](const auto& kind) {
    return kind.second.first + kind.second.second >= needed;
  };
  const auto best = std::ranges::max_element(
      supply, {}, [&](const auto& kind) { return std::pair(is_enough(kind), kind.second.first); });
  if (best == supply.end()) return;
  claim.usable = best->second.first;
  if (!is_enough(*best)) return;
  claim.kind = best->first;
  claim.promised = claim.usable < needed;
  // One that must wait for the rest keeps these from the claims after it.
  for (int64_t i = std::min(needed, claim.usable); i > 0; --i, --needed)
    claim.gains.push_back(*free.Take(claim));
  if (claim.promised) claim.gains.clear();
  std::vector<Offer> rest;
  for (const Offer& offer : offers) {
    if (!Suits(offer.seat, claim) || needed-- <= 0) {
      rest.push_back(offer);
    } else if (offer.donor != nullptr) {
      offer.donor->yields.push_back(offer.seat.id);
    }
  }
  offers = std::move(rest);
}

}  // namespace

void Allot(std::span<Claim> claims, const std::vector<WorkerSlot>& free,
           const std::vector<WorkerSlot>& coming) {
  FreeSeats seats(free);
  std::vector<Offer> offers;
  offers.reserve(coming.size());
  for (const WorkerSlot& seat : coming) offers.push_back({seat});
  for (Claim& claim : std::views::reverse(claims)) {
    for (int64_t i = std::ssize(claim.held) - 1; i >= claim.least; --i)
      offers.push_back({claim.held[i], &claim});
  }
  std::set<std::pair<int64_t, Claim*>> growing;  // By size, and then in order.
  for (Claim& claim : claims) {
    MeetLeast(claim, seats, offers);
    if (SizeOf(claim) >= claim.least) growing.emplace(SizeOf(claim), &claim);
  }
  while (!growing.empty() && !seats.empty()) {
    const auto [size, claim] = growing.extract(growing.begin()).value();
    const std::optional<WorkerId> id = size < claim->most ? seats.Take(*claim) : std::nullopt;
    if (!id) continue;
    claim->gains.push_back(*id);
    growing.emplace(size + 1, claim);
  }
}

void PutLargestNodesFirst(std::vector<WorkerSlot>& seats) {
  std::map<std::string_view, int64_t> sizes;
  for (const WorkerSlot& seat : seats) ++sizes[seat.node];
  if (sizes.size() > 1)
    std::ranges::sort(seats, {}, [&](const WorkerSlot& seat) {
      return std::tuple(-sizes[seat.node], seat.node, seat.id);
    });
}

}  // namespace halfstep::coordinator
