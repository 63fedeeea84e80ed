#include "coordinator/core/agreement.h"

#include <algorithm>
#include <map>

namespace halfstep::coordinator {

Agreement CompareDigests(Reports reports, const std::vector<bool>& originals,
                         std::optional<uint64_t> agreed) {
  const bool loaded = std::ranges::count(originals, true) == 0;
  std::vector<int> voters;
  std::map<uint64_t, size_t> votes;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    if (!reports[rank].has_digest() || !(loaded || originals[rank])) continue;
    voters.push_back(rank);
    ++votes[reports[rank].digest()];
  }
  Agreement agreement{.digest = agreed};
  if (voters.empty()) return agreement;
  for (const auto& [digest, count] : votes) {
    if (!agreed && 2 * count > voters.size()) agreement.digest = digest;
  }
  const auto differs = [&](int rank) { return agreement.digest != reports[rank].digest(); };
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    if (reports[rank].has_digest() && differs(rank)) agreement.stale.push_back(rank);
  }
  std::ranges::copy_if(voters, std::back_inserter(agreement.odd), differs);
  agreement.repairable =
      agreement.odd.empty() || ((agreed || loaded) && agreement.odd.size() < voters.size());
  if (agreement.odd.empty()) agreement.odd = agreement.stale;
  return agreement;
}

}  // namespace halfstep::coordinator
