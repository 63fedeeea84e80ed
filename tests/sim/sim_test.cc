#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/sim/simulation.h"
#include "tests/support/seeds.h"

namespace halfstep::sim {
namespace {

constexpr int kShards = 2;

class Storms : public ::testing::TestWithParam<int> {};

TEST_P(Storms, BreakNoRuleAndChangeNoBit) {
  std::map<std::string, int64_t> counts;
  int failures = 0;
  for (int64_t seed = GetParam(); seed < testing::Setting("HALFSTEP_SEEDS", 2000) && failures < 5;
       seed += kShards) {
    const Summary summary = Simulate(seed);
    EXPECT_EQ(summary.violation, "")
        << "to replay: HALFSTEP_SEED=" << seed << " sim_test --gtest_filter='Replay*'";
    failures += summary.violation.empty() ? 0 : 1;
    for (const auto& [what, count] : summary.counts) counts[what] += count;
  }
  for (const char* what : {"retry",         "skip",           "lost_worker",
                           "stall",         "rollback",       "lost part",
                           "divergence",    "repair",         "checkpoint_failed",
                           "export_failed", "command_failed", "pause",
                           "set",           "cordon",         "failure",
                           "spike",         "cordoned",       "repeated",
                           "straggler",     "lost copy",      "frozen",
                           "no room",       "spike rollback"})
    EXPECT_GT(counts[what], 0) << "no storm brought a " << what;
}

INSTANTIATE_TEST_SUITE_P(Shards, Storms, ::testing::Range(0, kShards));

// In this storm a cancelled job's last checkpoint fails while a shard's only holder is redialling.
TEST(RareStorms, BreakNoRule) { EXPECT_EQ(Simulate(3202).violation, ""); }

TEST(Replay, ASeedGivesTheSameRunAgain) {
  const int64_t chosen = testing::Setting("HALFSTEP_SEED", -1);
  if (chosen >= 0) {
    EXPECT_EQ(Simulate(chosen, Bug::kNone, true).violation, "");
    return;
  }
  const auto trace = [](int seed) {
    ::testing::internal::CaptureStdout();
    Simulate(seed, Bug::kNone, true);
    return ::testing::internal::GetCapturedStdout();
  };
  for (int seed = 0; seed < 5; ++seed)
    EXPECT_TRUE(trace(seed) == trace(seed) && trace(seed) != trace(seed + 1));
}

TEST(PlantedBugs, AreEachCaughtByTheirOwnRule) {
  for (const auto& [bug, rule] :
       std::map<Bug, std::string>{{Bug::kAnnouncesBeforeSync, "announced twice"},
                                  {Bug::kAppliesRepeats, "was applied after step"},
                                  {Bug::kAppliesAnyVerdict, "overflowed was applied"},
                                  {Bug::kHidesRejoinInfo, "steps were lost"},
                                  {Bug::kAcceptsStaleReports, "differs at step"},
                                  {Bug::kSnapshotsLiveWeights, "weights of another step"},
                                  {Bug::kCommitsUnwritten, "lacks a file"},
                                  {Bug::kNeverTimesOut, "did not finish"},
                                  {Bug::kIgnoresDigests, "corrupt weights were saved"},
                                  {Bug::kCancelsAtOnce, "unsaved"},
                                  {Bug::kSavesNoSpikeState, "differs at step"},
                                  {Bug::kHidesOwnNorms, "miscalculated gradient was applied"},
                                  {Bug::kHidesTimings, "was not named"},
                                  {Bug::kMisnamesShard, "another's part"},
                                  {Bug::kClaimsNoRoom, "has one copy"}}) {
    int seed = 0;
    while (seed < 500 && Simulate(seed, bug).violation.find(rule) == std::string::npos) ++seed;
    EXPECT_LT(seed, 500) << "nothing was caught by \"" << rule << "\"";
  }
}

}  // namespace
}  // namespace halfstep::sim
