#include "coordinator/core/allotment.h"

#include <algorithm>
#include <map>
#include <ranges>

namespace halfstep::coordinator {
namespace {

struct Offer {
  Seat seat;
  bool is_free = false;
  Claim* donor = nullptr;
};

int64_t SizeOf(const Claim& claim) { return std::ssize(claim.held) + std::ssize(claim.gains); }

bool Suits(const Seat& seat, const Claim& claim) {
  return seat.protocol >= claim.protocol && claim.kind.value_or(seat.kind) == seat.kind &&
         (claim.unfit == nullptr || !claim.unfit->contains(seat.id));
}

// Takes what it needs out of `offers`, whose free ones come first.
void MeetLeast(Claim& claim, std::vector<Offer>& offers) {
  int64_t needed = claim.least - SizeOf(claim);
  if (needed <= 0) return;
  std::map<std::string_view, std::pair<int64_t, int64_t>> supply;  // Free, and in all.
  for (const Offer& offer : offers) {
    if (!Suits(offer.seat, claim)) continue;
    supply[offer.seat.kind].first += offer.is_free ? 1 : 0;
    ++supply[offer.seat.kind].second;
  }
  const auto best = std::ranges::max_element(supply, {}, [&](const auto& entry) {
    return std::pair(entry.second.second >= needed, entry.second.first);
  });
  if (best == supply.end()) return;
  claim.usable = best->second.first;
  if (best->second.second < needed) return;
  claim.kind = best->first;
  claim.promised = claim.usable < needed;
  std::vector<Offer> rest;
  for (const Offer& offer : offers) {
    if (!Suits(offer.seat, claim) || needed-- <= 0) {
      rest.push_back(offer);
    } else if (offer.donor != nullptr) {
      offer.donor->yields.push_back(offer.seat.id);
    } else if (!claim.promised) {
      claim.gains.push_back(offer.seat.id);
    }
  }
  offers = std::move(rest);
}

}  // namespace

void Allot(std::span<Claim> claims, const std::vector<Seat>& free,
           const std::vector<Seat>& coming) {
  std::vector<Offer> offers;
  offers.reserve(free.size() + coming.size());
  for (const Seat& seat : free) offers.push_back({seat, true});
  for (const Seat& seat : coming) offers.push_back({seat});
  for (Claim& claim : std::views::reverse(claims)) {
    for (int64_t i = std::ssize(claim.held) - 1; i >= claim.least; --i)
      offers.push_back({claim.held[i], false, &claim});
  }
  for (Claim& claim : claims) MeetLeast(claim, offers);

  for (const Offer& offer : offers) {
    if (!offer.is_free) break;
    Claim* smallest = nullptr;
    for (Claim& claim : claims) {
      const int64_t size = SizeOf(claim);
      if (size >= claim.least && size < claim.most && Suits(offer.seat, claim) &&
          (smallest == nullptr || size < SizeOf(*smallest)))
        smallest = &claim;
    }
    if (smallest != nullptr) smallest->gains.push_back(offer.seat.id);
  }
}

}  // namespace halfstep::coordinator
