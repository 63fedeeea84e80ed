// What the digests of a generation's replicas show.
#pragma once

#include <optional>
#include <vector>

#include "coordinator/training/evidence.h"

namespace halfstep::coordinator {

// For each part of the state, the ranks that hold it.
using RanksByPart = std::vector<std::vector<int>>;

// The result of comparing replicas.
struct DigestVote {
  std::optional<uint64_t> digest;  // The good one, if that can be told.
  std::vector<int> divergent;      // The ranks that are to blame, or else all that voted.
  std::vector<int> stale;          // All those without the good one, copies of divergent ones too.
  // The divergent replicas have had no part in an update, and a good one is left to copy.
  bool repairable = false;
};

// Compares the digests of replicas that each have the whole state.
// `originals` says which ranks had the weights before the task. The others' are copies, and have no
// vote, unless all have just loaded theirs. `agreed` is the digest that these weights have had
// before. A rank that reports no digest is taken to be good.
DigestVote CompareDigests(Reports reports, const std::vector<bool>& originals,
                          std::optional<uint64_t> agreed);

// Compares what the ranks' last updates wrote, for a state in `parts`. A rank that found its own
// state damaged is divergent, and then no other is. A divergent rank has had a part in an update,
// so the result is never repairable.
DigestVote CompareUpdates(Reports reports, const RanksByPart& parts);

// As CompareDigests, for a state in `parts`. `digest` is
// the first part's, and `later` gets the others'; `progress_record` has those that were agreed.
DigestVote CompareParts(Reports reports, const std::vector<bool>& originals,
                        const RanksByPart& parts, const worker::v1::ProgressRecord& progress_record,
                        std::vector<uint64_t>& later);

}  // namespace halfstep::coordinator
