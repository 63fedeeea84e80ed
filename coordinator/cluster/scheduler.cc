#include "coordinator/cluster/scheduler.h"

#include <absl/functional/function_ref.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <tuple>

namespace halfstep::coordinator {
namespace {

// A worker that is not free yet.
struct Offer {
  WorkerSlot slot;
  Request* donor = nullptr;  // Unless it is on its way already.
  bool evicts = false;       // The donor needs it for its minimum.
};

int64_t SizeOf(const Request& request) {
  return std::ssize(request.held) + std::ssize(request.gains);
}

bool Suits(const WorkerSlot& slot, const Request& request) {
  return request.kind.value_or(slot.kind) == slot.kind && request.job_folder == slot.job_folder &&
         request.engine == slot.engine &&
         (request.unfit == nullptr || !request.unfit->contains(slot.id));
}

class FreeSlots {
 public:
  explicit FreeSlots(const std::vector<WorkerSlot>& slots) {
    for (const WorkerSlot& slot : slots) by_node_[slot.node].push_back(slot);
  }

  bool empty() const { return by_node_.empty(); }
  auto all() const { return by_node_ | std::views::values | std::views::join; }

  // From a node that the request is on; or else the smallest with all that it wants; or else the
  // largest.
  std::optional<WorkerId> Take(const Request& request) {
    const bool is_choosy = request.slow != nullptr && SizeOf(request) >= request.min;
    const auto suits = [&](const WorkerSlot& slot) {
      return Suits(slot, request) && !(is_choosy && request.slow->contains(slot.id));
    };
    const auto [entry, is_new] = nodes_of_.try_emplace(&request);
    std::set<std::string_view>& own = entry->second;
    for (size_t i = 0; is_new && i < request.held.size(); ++i) own.insert(request.held[i].node);
    const auto best = std::ranges::max_element(by_node_, {}, [&](const auto& node) {
      const int64_t count = std::ranges::count_if(node.second, suits);
      const bool fits = count >= request.max - SizeOf(request);
      return std::tuple(count > 0, own.contains(node.first), fits, fits ? -count : count);
    });
    if (best == by_node_.end()) return std::nullopt;
    const auto slot = std::ranges::find_if(best->second, suits);
    if (slot == best->second.end()) return std::nullopt;
    const WorkerId id = slot->id;
    own.insert(best->first);
    best->second.erase(slot);
    if (best->second.empty()) by_node_.erase(best);
    return id;
  }

 private:
  std::map<std::string_view, std::vector<WorkerSlot>> by_node_;
  std::map<const Request*, std::set<std::string_view>> nodes_of_;
};

bool MayTake(const Offer& offer, const Request& request) {
  if (!Suits(offer.slot, request)) return false;
  if (offer.donor == nullptr) return true;
  if (request.job_id.empty()) return !offer.evicts;
  return offer.donor->priority + (offer.evicts ? 1 : 0) <= request.priority;
}

// Promises `request` up to `count` of the `offers` that are `wanted`. A donor that is left below
// its minimum gives up all its workers, which has it checkpoint and frees the rest for others.
void TakeOffers(const Request& request, int64_t count, std::vector<Offer>& offers,
                absl::FunctionRef<bool(const Offer&)> wanted) {
  const auto yield = [&](Offer& offer) {
    Request& donor = *std::exchange(offer.donor, nullptr);
    donor.yields.push_back(offer.slot.id);
    if (!request.job_id.empty() && donor.priority < request.priority)
      donor.preempted_by = request.job_id;
  };
  std::set<WorkerId> taken;
  for (Offer& offer : offers) {
    if (std::ssize(taken) >= count) break;
    if (!MayTake(offer, request) || !wanted(offer)) continue;
    taken.insert(offer.slot.id);
    Request* const donor = offer.donor;
    if (donor == nullptr) continue;
    yield(offer);
    if (!offer.evicts) continue;
    donor->max = 0;
    for (Offer& other : offers) {
      if (other.donor == donor) yield(other);
    }
  }
  std::erase_if(offers, [&](const Offer& offer) { return taken.contains(offer.slot.id); });
}

void MeetMinimum(Request& request, FreeSlots& free, std::vector<Offer>& offers) {
  int64_t needed = request.min - SizeOf(request);
  if (needed <= 0 || request.max == 0) return;
  std::map<std::string_view, std::pair<int64_t, int64_t>> supply;  // Free, and on offer.
  for (const WorkerSlot& slot : free.all()) supply[slot.kind].first += Suits(slot, request) ? 1 : 0;
  for (const Offer& offer : offers)
    supply[offer.slot.kind].second += MayTake(offer, request) ? 1 : 0;
  const auto is_enough = [&](const auto& kind) {
    return kind.second.first + kind.second.second >= needed;
  };
  const auto best = std::ranges::max_element(
      supply, {}, [&](const auto& kind) { return std::pair(is_enough(kind), kind.second.first); });
  if (best == supply.end()) return;
  request.usable = best->second.first;
  if (!is_enough(*best)) return;
  request.kind = best->first;
  request.promised = request.usable < needed;
  // One that must wait for the rest keeps these from the requests after it.
  for (int64_t i = std::min(needed, request.usable); i > 0; --i, --needed)
    request.gains.push_back(*free.Take(request));
  if (request.promised) request.gains.clear();
  TakeOffers(request, needed, offers, [](const Offer& /*offer*/) { return true; });
}

}  // namespace

void Schedule(std::span<Request> requests, const std::vector<WorkerSlot>& free,
              const std::vector<WorkerSlot>& coming) {
  FreeSlots slots(free);
  std::vector<Offer> offers;
  offers.reserve(coming.size());
  for (const WorkerSlot& slot : coming) offers.push_back({slot});
  for (Request& request : std::views::reverse(requests)) {
    for (int64_t i = std::ssize(request.held) - 1; i >= request.min; --i)
      offers.push_back({request.held[i], &request});
  }
  for (Request& request : std::views::reverse(requests)) {
    for (int64_t i = 0; i < std::min(std::ssize(request.held), request.min); ++i)
      offers.push_back({request.held[i], &request, /*evicts=*/true});
  }
  std::set<std::tuple<int32_t, int64_t, Request*>> growing;  // By priority, size and order.
  for (Request& request : requests) {
    MeetMinimum(request, slots, offers);
    if (SizeOf(request) >= request.min)
      growing.emplace(-request.priority, SizeOf(request), &request);
  }
  while (!growing.empty() && !slots.empty()) {
    const auto [urgency, size, request] = growing.extract(growing.begin()).value();
    const std::optional<WorkerId> id = size < request->max ? slots.Take(*request) : std::nullopt;
    if (!id) continue;
    request->gains.push_back(*id);
    growing.emplace(urgency, size + 1, request);
  }
  for (const Request& request : requests) {
    if (request.job_id.empty() || SizeOf(request) < request.min || !request.yields.empty())
      continue;
    TakeOffers(request, request.max - SizeOf(request), offers, [&](const Offer& offer) {
      const bool is_slow = request.slow != nullptr && request.slow->contains(offer.slot.id);
      return !is_slow && (offer.donor == nullptr ||
                          (!offer.evicts && offer.donor->priority < request.priority));
    });
  }
}

void PutLargestNodesFirst(std::vector<WorkerSlot>& slots) {
  std::map<std::string_view, int64_t> sizes;
  for (const WorkerSlot& slot : slots) ++sizes[slot.node];
  if (sizes.size() > 1)
    std::ranges::sort(slots, {}, [&](const WorkerSlot& slot) {
      return std::tuple(-sizes[slot.node], slot.node, slot.id);
    });
}

}  // namespace halfstep::coordinator
