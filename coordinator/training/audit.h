// Compares the rounds of an audit, in each of which the ranks did the same attempt's work.
//
// A share is the work of one stage on one data-parallel place's samples. Rotations move each share
// from worker to worker. Devices need not repeat their bits, so a result counts as wrong only if
// four others agree with each other far more closely than with it.
#pragma once

#include <set>
#include <span>
#include <vector>

#include "coordinator/training/evidence.h"

namespace halfstep::coordinator {

// Results closer than this share of their size are the same.
inline constexpr double kAuditTolerance = 1e-3;
// An audit whose first results differ goes on to this many rounds.
inline constexpr int kAuditRounds = 6;

// What every rank made of its share in one round.
struct AuditRound {
  struct Result {
    double norm = 0;  // Of its own gradient. NaN if the engine could not tell.
    double loss = 0;  // The mean over its samples.
  };

  static AuditRound Of(Reports reports, int dp_size, int rotation);

  int rotation = 0;
  std::vector<Result> results;  // By rank.
};

// The largest ratio of a rank's gradient norm to the median of those in its stage that had work.
double Lopsidedness(const AuditRound& round, int dp_size);

// Whether the ranks of each stage, which all had the same micro-batch, gave the same result. A
// micro-batch with a fault or with no gradient shows nothing, and so does not pass.
bool PassesSpotCheck(Reports reports, int dp_size);

// What the rounds of an audit show.
struct AuditFinding {
  double factor = 1;        // The largest ratio between two results for one share.
  bool is_noisy = false;    // Workers do not repeat their own results, so nothing can be told.
  std::set<int> outvoted;   // Ranks with a result that the others agree against.
  std::set<int> erratic;    // Those of them that did not repeat their own result.
  std::set<int> disputing;  // Ranks that each repeat their own result, with no majority among them.
  // One rank's gradient stands so far above its peers' that no earlier step can have had the like.
  bool is_blatant = false;

  bool agrees() const { return factor <= 1 + kAuditTolerance; }
};

// Only `factor` means anything until there are kAuditRounds.
AuditFinding CompareRounds(std::span<const AuditRound> rounds, int dp_size);

}  // namespace halfstep::coordinator
