#include "coordinator/job/digest_vote.h"

#include <algorithm>
#include <map>

namespace halfstep::coordinator {

DigestVote CompareDigests(Reports reports, const std::vector<bool>& originals,
                          std::optional<uint64_t> agreed) {
  const bool loaded = std::ranges::count(originals, true) == 0;
  std::vector<int> voters;
  std::map<uint64_t, size_t> votes;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    if (!reports[rank].has_digest() || !(loaded || originals[rank])) continue;
    voters.push_back(rank);
    ++votes[reports[rank].digest()];
  }
  DigestVote agreement{.digest = agreed};
  if (voters.empty()) return agreement;
  for (const auto& [digest, count] : votes) {
    if (!agreed && 2 * count > voters.size()) agreement.digest = digest;
  }
  const auto differs = [&](int rank) { return agreement.digest != reports[rank].digest(); };
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    if (reports[rank].has_digest() && differs(rank)) agreement.stale.push_back(rank);
  }
  std::ranges::copy_if(voters, std::back_inserter(agreement.divergent), differs);
  agreement.repairable = agreement.divergent.empty() ||
                         ((agreed || loaded) && agreement.divergent.size() < voters.size());
  if (agreement.divergent.empty()) agreement.divergent = agreement.stale;
  return agreement;
}

DigestVote CompareUpdates(Reports reports, const RanksByPart& parts) {
  DigestVote agreement;
  const auto size = static_cast<int>(reports.size());
  for (int rank = 0; rank < size; ++rank) {
    if (reports[rank].state_damaged()) agreement.divergent.push_back(rank);
  }
  for (const std::vector<int>& holders : parts) {
    if (!agreement.divergent.empty()) break;
    std::map<uint64_t, std::vector<int>> ranks;  // By checksum.
    size_t voters = 0;
    for (const int rank : holders) {
      if (!reports[rank].has_update_checksum()) continue;
      ranks[reports[rank].update_checksum()].push_back(rank);
      ++voters;
    }
    for (const auto& [checksum, group] : ranks) {
      if (2 * group.size() <= voters)
        std::ranges::copy(group, std::back_inserter(agreement.divergent));
      if (2 * group.size() > voters && ranks.size() > 1) agreement.digest = checksum;
    }
  }
  std::ranges::sort(agreement.divergent);
  return agreement;
}

DigestVote CompareParts(Reports reports, const std::vector<bool>& originals,
                        const RanksByPart& parts, const worker::v1::ProgressRecord& progress_record,
                        std::vector<uint64_t>& later) {
  const bool agreed =
      progress_record.has_digest() && progress_record.later_digests_size() == std::ssize(parts) - 1;
  DigestVote whole;
  for (int part = 0; part < std::ssize(parts); ++part) {
    const std::vector<int>& holders = parts[part];
    std::vector<worker::v1::Report> digests(holders.size());
    std::vector<bool> are_originals(holders.size());
    for (size_t i = 0; i < holders.size(); ++i) {
      if (reports[holders[i]].has_digest()) digests[i].set_digest(reports[holders[i]].digest());
      are_originals[i] = originals[holders[i]];
    }
    const DigestVote one =
        CompareDigests(digests, are_originals,
                       agreed ? std::optional(part == 0 ? progress_record.digest()
                                                        : progress_record.later_digests(part - 1))
                              : std::nullopt);
    for (const int rank : one.divergent) whole.divergent.push_back(holders[rank]);
    for (const int rank : one.stale) whole.stale.push_back(holders[rank]);
    whole.repairable = one.repairable && (part == 0 || whole.repairable);
    if (part == 0 || !one.digest) whole.digest = one.digest;
    if (part > 0) later.push_back(one.digest.value_or(0));
  }
  return whole;
}

}  // namespace halfstep::coordinator
