#include "coordinator/job/consistency_checker.h"

#include <algorithm>

#include "common/spec/spec.h"

namespace halfstep::coordinator {
namespace {

RanksByPart GroupByPart(const std::vector<Member>& members, Reports reports) {
  RanksByPart parts(members.front().parallel.parts());
  for (int rank = 0; rank < std::ssize(reports); ++rank)
    parts[members[rank].parallel.part()].push_back(rank);
  return parts;
}

v1::DivergenceEvent DescribeDivergence(const DigestVote& vote, Reports reports,
                                       const std::vector<Member>& members, int64_t step) {
  constexpr size_t kMaxListed = 16;
  v1::DivergenceEvent divergence;
  divergence.set_step(step);
  divergence.set_repaired(vote.repairable);
  if (reports[vote.divergent.front()].state_damaged()) divergence.set_self_checked(true);
  if (vote.digest && members.front().parallel.parts() == 1)
    divergence.set_digest(fmt::format("{:016x}", *vote.digest));
  for (const int rank :
       std::span(vote.divergent).first(std::min(vote.divergent.size(), kMaxListed))) {
    const worker::v1::Report& report = reports[rank];
    v1::OddReplica& replica = *divergence.add_replicas();
    replica.set_rank(rank);
    replica.set_worker(members[rank].name);
    replica.set_digest(
        fmt::format("{:016x}", report.has_digest() ? report.digest() : report.update_checksum()));
  }
  return divergence;
}

}  // namespace

bool ConsistencyChecker::ComparisonDue(const v1::JobSpec& spec,
                                       const worker::v1::ProgressRecord& record,
                                       bool has_frozen_weights) const {
  const int64_t interval = !ChecksEveryUpdate(spec) ? spec.workers().compare_every_steps()
                           : has_frozen_weights     ? kFrozenCompareSteps
                                                    : 0;
  return suspicious_ ||
         (interval > 0 && record.state().step() % interval == 0 && !record.has_digest());
}

ConsistencyChecker::Finding ConsistencyChecker::CheckUpdates(Reports reports,
                                                             const std::vector<Member>& members,
                                                             int64_t step) {
  Finding finding{CompareUpdates(reports, GroupByPart(members, reports))};
  if (!finding.vote.divergent.empty()) {
    finding.divergence = DescribeDivergence(finding.vote, reports, members, step);
  } else if (std::ranges::all_of(reports, &worker::v1::Report::has_update_checksum)) {
    compared_step_ = step;
  }
  return finding;
}

ConsistencyChecker::Finding ConsistencyChecker::CheckDigests(
    Reports reports, const std::vector<Member>& members, const worker::v1::ProgressRecord& record) {
  std::vector<bool> originals(reports.size());
  for (size_t rank = 0; rank < originals.size(); ++rank)
    originals[rank] = members[rank].Has(WeightVersion::Of(record.update().task()));
  Finding finding;
  finding.vote = CompareParts(reports, originals, GroupByPart(members, reports), record,
                              finding.later_digests);
  suspicious_ = false;
  const int64_t step = record.state().step();
  if (!finding.vote.divergent.empty())
    finding.divergence = DescribeDivergence(finding.vote, reports, members, step);
  if (!finding.divergence || finding.vote.repairable) compared_step_ = step;
  return finding;
}

}  // namespace halfstep::coordinator
