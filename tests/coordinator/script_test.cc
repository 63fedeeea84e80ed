// Jobs whose workers are the processes of a script.

#include "tests/coordinator/fake_world.h"

namespace halfstep::coordinator {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class ScriptTest : public ::testing::Test, public FakeWorld {
 protected:
  void SubmitScript(const std::string& folder, const std::string& script = "") {
    testing::Must(Order(&Cluster::Submit, fmt::format("folder: '{}' spec {{name: '{}' steps: 10 "
                                                      "script {{lr: 0.5 valid_set: 'v' {}}}}}",
                                                      folder, folder, script)));
  }

  // Answers a worker's TrainTask with `requests` in place of an attempt.
  void Defer(WorkerId id, const std::string& requests) {
    worker::v1::Report report = Finish(id);
    report.clear_trained();
    testing::MergeText(requests, *report.mutable_requests());
    Report(id, report);
  }
};

TEST_F(ScriptTest, AJobGoesOnlyToItsOwnScriptWhichGetsNoOther) {
  Join();
  JoinAsScript("a");
  SubmitScript("b");
  const std::string native = Submit("workers {min: 2}");
  EXPECT_THAT(job("b").reason(), HasSubstr("started from its script with HALFSTEP_JOB=b"));
  EXPECT_THAT(job(native).workers(), IsEmpty());
  SubmitScript("a");
  EXPECT_THAT(job("a").workers(), ElementsAre("w2"));
  RunAll();
  EXPECT_EQ(job("a").state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(job("a").export_source().worker(), "w2");
  EXPECT_EQ(job("b").state(), v1::JOB_STATE_QUEUED);
  EXPECT_EQ(job(native).state(), v1::JOB_STATE_QUEUED);
}

TEST_F(ScriptTest, AScriptCannotGetIntoAnotherJobByClaimingItsReplica) {
  Start();
  const worker::v1::RejoinInfo claimed = workers.at(1).session.rejoin_info().value();
  const WorkerId script = JoinAsScript(job("job-1").folder());
  Lose(script);
  Reconnect(script, &claimed);
  EXPECT_THAT(job("job-1").workers(), ElementsAre("w1", "w2"));
}

TEST_F(ScriptTest, WhatAnyRankAsksForIsMetBeforeTheStepIsPlannedAgain) {
  JoinAsScript("a");
  JoinAsScript("a");
  SubmitScript("a");
  RunToStep(4);
  Defer(1, "validate: true");
  Defer(2, "checkpoint: true");
  RunToStep(4);
  EXPECT_TRUE(plan(1).train().requests_heard());
  EXPECT_THAT(Steps(&v1::Event::validation), ElementsAre(3));
  EXPECT_THAT(Steps(&v1::Event::checkpoint), ElementsAre(3));
  RunToStep(5);
  EXPECT_FALSE(plan(1).train().requests_heard());
  EXPECT_THAT(workers.at(2).applied, ElementsAre(1, 2, 3, 4));
}

TEST_F(ScriptTest, AStopHoldsThroughAResumeUntilTheJobIsGivenAnotherLength) {
  JoinAsScript("a");
  SubmitScript("a");
  RunToStep(4);
  Defer(1, "stop: true");
  RunAll();
  EXPECT_EQ(job("a").state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(job("a").exported_step(), 3);
  testing::Must(Order(&Cluster::Resume, "job: 'a'"));
  RunAll();
  EXPECT_EQ(job("a").exported_step(), 3);
  testing::Must(Order(&Cluster::Resume, "job: 'a' amendment {set {steps: 11}}"));
  RunAll();
  EXPECT_EQ(job("a").exported_step(), 11);
}

TEST_F(ScriptTest, AWorkerThatDefersAStepTwiceFailsTheJob) {
  JoinAsScript("a");
  SubmitScript("a");
  RunToStep(4);
  Defer(1, "");
  Defer(1, "");
  RunAll();
  EXPECT_THAT(job("a").reason(), HasSubstr("its report does not fit the task"));
  EXPECT_THAT(job("a").checkpoints(), ElementsAre(3));
}

TEST_F(ScriptTest, RanksThatDisagreeOnDeferringLoseNoStep) {
  JoinAsScript("a");
  JoinAsScript("a");
  SubmitScript("a");
  RunToStep(4);
  Defer(1, "checkpoint: true");
  RunAll();
  EXPECT_THAT(workers.at(2).applied, ElementsAre(1, 2, 3, 4, 5, 6, 7, 8, 9, 10));
  EXPECT_THAT(Steps(&v1::Event::checkpoint), ElementsAre(3, 10));
}

}  // namespace
}  // namespace halfstep::coordinator
