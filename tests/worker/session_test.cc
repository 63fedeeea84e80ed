#include "worker/agent/session.h"

#include <gtest/gtest.h>

#include <array>

namespace halfstep::protocol {
namespace {

worker::v1::TaskId Id(int64_t generation, int64_t sequence) {
  worker::v1::TaskId id;
  id.set_job_id("job-1");
  id.set_generation(generation);
  id.set_sequence(sequence);
  return id;
}

class SessionTest : public ::testing::Test {
 protected:
  // A generation's first task forms it, and the others are attempts.
  std::string Plan(int64_t generation, int64_t sequence, bool with_decision = false) {
    worker::v1::Directive directive;
    *directive.mutable_plan()->mutable_id() = Id(generation, sequence);
    if (sequence == 1) directive.mutable_plan()->mutable_form();
    if (sequence > 1) directive.mutable_plan()->mutable_train();
    if (with_decision) *directive.mutable_decision()->mutable_task() = Id(generation, sequence - 1);
    return Names(session_.OnDirective(directive));
  }

  std::string Finish(int64_t generation, int64_t sequence) {
    worker::v1::Report report;
    *report.mutable_task() = Id(generation, sequence);
    if (sequence == 1) report.mutable_formed();
    if (sequence > 1) report.mutable_trained();
    return Names(session_.OnFinished(report));
  }

  void ReachFirstReportOnAnAttempt() {
    ASSERT_EQ(Plan(1, 1), "run ");
    ASSERT_EQ(Finish(1, 1), "reply ");
    ASSERT_EQ(Plan(1, 2), "run ");
    ASSERT_EQ(Finish(1, 2), "reply ");
  }

  static std::string Names(const std::vector<Effect>& effects) {
    constexpr std::array kNames = {"settle ", "run ", "reply ", "drop ", "leave "};
    std::string names;
    for (const Effect& effect : effects) names += kNames[effect.index()];
    return names;
  }

  Session session_;
};

TEST_F(SessionTest, ARepeatedDirectiveAppliesAndRunsOnceAndGetsTheStoredReport) {
  ReachFirstReportOnAnAttempt();
  EXPECT_EQ(Plan(1, 3, true), "settle run ");
  EXPECT_EQ(Plan(1, 3, true), "");
  EXPECT_EQ(Finish(1, 3), "reply ");
  EXPECT_EQ(Plan(1, 3, true), "reply ");
}

TEST_F(SessionTest, NoTaskOfItsGenerationOverwritesAGradientThatAwaitsItsDecision) {
  ReachFirstReportOnAnAttempt();
  EXPECT_EQ(Plan(1, 3), "");
}

TEST_F(SessionTest, ANewGenerationVoidsAllThatBelongsToTheOld) {
  ReachFirstReportOnAnAttempt();
  EXPECT_EQ(Plan(2, 1), "run ");
  EXPECT_EQ(Plan(1, 3, true), "");
  EXPECT_EQ(Plan(1, 1), "");
  EXPECT_EQ(Finish(1, 2), "");
}

TEST_F(SessionTest, AReplicaAndItsGradientOutlastTheStream) {
  ReachFirstReportOnAnAttempt();
  EXPECT_EQ(Names(session_.OnDisconnected()), "leave ");
  EXPECT_TRUE(session_.rejoin_info().value().holds_gradient());
  worker::v1::Directive resent;
  *resent.mutable_decision()->mutable_task() = Id(1, 2);
  EXPECT_EQ(Names(session_.OnDirective(resent)), "settle ");
  EXPECT_FALSE(session_.rejoin_info().value().holds_gradient());
}

TEST_F(SessionTest, AReplicaThatWasStillLoadingIsDroppedWithTheStream) {
  ASSERT_EQ(Plan(1, 1), "run ");
  EXPECT_EQ(Names(session_.OnDisconnected()), "drop ");
  EXPECT_FALSE(session_.rejoin_info());
  EXPECT_EQ(Plan(1, 2), "");
}

TEST_F(SessionTest, NeitherALateReleaseNorALateFormTaskUndoesTheOther) {
  ASSERT_EQ(Plan(3, 1), "run ");
  worker::v1::Directive release;
  release.set_release("job-1");
  release.set_released_generation(2);
  EXPECT_EQ(Names(session_.OnDirective(release)), "");
  release.set_released_generation(3);
  EXPECT_EQ(Names(session_.OnDirective(release)), "drop ");
  EXPECT_EQ(Plan(3, 1), "");
  EXPECT_EQ(Plan(4, 1), "run ");
}

}  // namespace
}  // namespace halfstep::protocol
