// Checkpoints, and the commands that rest on them.

#include "tests/coordinator/fake_world.h"

namespace halfstep::coordinator {
namespace {

using ::testing::ElementsAre;
using testing::FailsWith;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using testing::IsRefusedWith;
using testing::Must;

class Saving : public ::testing::Test, protected FakeWorld {
 protected:
  const v1::Job& only() const { return job("job-1"); }
  Status Set(const std::string& keys) {
    return Order(&Cluster::Update, "job: 'job-1' amendment {set {" + keys + "}}");
  }
};

TEST_F(Saving, TrainingGoesOnWhileOneCheckpointIsWrittenAndWaitsForNoMoreThanOne) {
  slow_disk = true;
  Start("checkpoint {every_steps: 3}");
  RunAll();
  EXPECT_EQ(only().progress().step(), 6);
  EXPECT_THAT(disk, IsEmpty());
  FinishWriting();
  EXPECT_THAT(only().checkpoints(), ElementsAre(3));
  EXPECT_EQ(disk.begin()->second.state().cursor(), 3 * 16);
}

TEST_F(Saving, TheFinalCheckpointIsWrittenFromTheLiveBuffers) {
  slow_disk = true;
  Start();
  RunAll();
  EXPECT_EQ(only().state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_THAT(only().checkpoints(), ElementsAre(10));
}

TEST_F(Saving, ACheckpointWhoseWriterDiedIsOwed) {
  slow_disk = true;
  Start("checkpoint {every_steps: 3}");
  Lose(2);
  slow_disk = false;
  RunToStep(5);
  EXPECT_THAT(only().checkpoints(), ElementsAre(3));
}

TEST_F(Saving, AFailedWriteKeepsTheLastGoodCheckpointAndTheJob) {
  Start("checkpoint {every_steps: 3 keep: 1}");
  slow_disk = true;
  RunToStep(8);
  FinishWriting(absl::ResourceExhaustedError("the disk is full"));
  EXPECT_THAT(Warnings(), HasSubstr("step 6 failed: worker w1: the disk is full"));
  EXPECT_THAT(only().checkpoints(), ElementsAre(3));
  EXPECT_EQ(only().state(), v1::JOB_STATE_RUNNING);
}

TEST_F(Saving, AStepThatOnceFailedToSaveIsTriedAgainBeforeItsLastHolderLeaves) {
  slow_disk = true;
  Start("checkpoint {every_steps: 3}");
  FinishWriting(absl::ResourceExhaustedError("the disk is full"));
  slow_disk = false;
  Drain(1);
  Lose(2);
  RunAll();
  Must(dismissals.at(1));
  EXPECT_THAT(only().checkpoints(), ElementsAre(3));
}

TEST_F(Saving, TheBestByValidationLossIsKeptAlsoAfterARestart) {
  validation_loss = [](int64_t step) { return step == 2 ? 1 : 2; };
  Start("data {valid: 'v'} validate {every_steps: 2} checkpoint {every_steps: 2 keep: 1}");
  Restart();
  Reconnect(1);
  Reconnect(2);
  RunAll();
  EXPECT_THAT(only().checkpoints(), ElementsAre(2, 10));
  EXPECT_EQ(only().best_checkpoint(), 2);
}

TEST_F(Saving, SpaceIsCheckedBeforeTheFirstStep) {
  free_bytes = 3999;
  Start();
  EXPECT_THAT(only().reason(), HasSubstr("one checkpoint takes 2.9 KiB"));
  EXPECT_EQ(only().progress().step(), 0);
  free_bytes = 4000;
  Must(Resume("job-1", "checkpoint {every_steps: 2}"));
  RunAll();
  EXPECT_THAT(Warnings(), HasSubstr("lower checkpoint.keep"));
  EXPECT_EQ(only().state(), v1::JOB_STATE_SUCCEEDED);
}

TEST_F(Saving, AJobThatFinishesOnAFullDiskKeepsItsWeightsUntilThereIsRoom) {
  Start();
  RunUntil([&] { return workers.at(1).plan.value_or(worker::v1::Plan()).has_snapshot(); });
  for (int task = 0; task < 2; ++task) {
    Fail(1, StatusCode::kResourceExhausted);
    Report(2, Finish(2));
  }
  EXPECT_THAT(Warnings(), HasSubstr("keeps trying"));
  Pass(kSaveRetryInterval);
  RunAll();
  EXPECT_EQ(only().state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_THAT(only().checkpoints(), ElementsAre(10));
}

TEST_F(Saving, PausingCheckpointsAndFreesTheWorkersEvenIfTheCoordinatorDiesFirst) {
  Start();
  Must(Order(&Cluster::Pause, "job: 'job-1'"));
  Restart();
  Reconnect(1);
  Reconnect(2);
  RunAll();
  EXPECT_EQ(only().state(), v1::JOB_STATE_PAUSED);
  EXPECT_THAT(only().checkpoints(), ElementsAre(3));
  EXPECT_THAT(only().workers(), IsEmpty());
  Must(Order(&Cluster::Resume, "job: 'job-1'"));
  RunAll();
  EXPECT_EQ(only().state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_THAT(Steps(&v1::Event::command), ElementsAre(3, 3));
  EXPECT_THAT(Steps(&v1::Event::rollback), IsEmpty());
}

TEST_F(Saving, APauseThatCannotCheckpointIsDroppedAndLosesNothing) {
  Start();
  Must(Order(&Cluster::Pause, "job: 'job-1'"));
  Report(1, Finish(1));
  Report(2, Finish(2));
  Fail(1, StatusCode::kResourceExhausted);
  RunAll();
  EXPECT_THAT(Warnings(), HasSubstr("pausing without a checkpoint would lose steps"));
  EXPECT_EQ(only().state(), v1::JOB_STATE_SUCCEEDED);
}

TEST_F(Saving, NewSettingsHoldFromOneStepWhateverDiesLater) {
  Start();
  EXPECT_THAT(Set("seed: 2"), IsRefusedWith("seed: 1 -> 2"));
  EXPECT_THAT(Set("steps: 2"), IsRefusedWith("has come to step 4"));
  Must(Set("optimizer {lr: 0.5} precision {recipe: 'bf16'} steps: 12"));
  RunToStep(7);
  EXPECT_EQ(plan(1).train().recipe(), "bf16");
  Restart();
  Join();
  Pass(Timeouts().reconnect);
  RunAll();
  EXPECT_THAT(Steps(&v1::Event::rollback), ElementsAre(4));
  EXPECT_EQ(only().progress().step(), 12);
  for (const v1::Event& event : events) {
    if (!event.has_attempt()) continue;
    EXPECT_EQ(event.attempt().lr() == 0.5, event.attempt().step() > 4);
  }
}

TEST_F(Saving, SettingsThatTheWorkersRefuseAreChangedBackAndTheJobGoesOn) {
  Start();
  Must(Set("optimizer {lr: 0.5}"));
  RunUntil([&] { return workers.at(1).plan.value_or(worker::v1::Plan()).has_form(); });
  Fail(1, StatusCode::kInvalidArgument);
  RunAll();
  EXPECT_THAT(Warnings(), HasSubstr("the settings were changed back: planted"));
  EXPECT_EQ(only().state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(only().spec().optimizer().lr(), 3e-4);
}

TEST_F(Saving, AResumeThatTheWorkersRefuseLeavesTheSettingsAndCheckpointsAsTheyWere) {
  Start("checkpoint {every_steps: 4}");
  RunAll();
  Must(Order(&Cluster::Resume, "job: 'job-1' from_step: 0 amendment {set {seed: 2}}"));
  Fail(1, StatusCode::kInvalidArgument);
  EXPECT_THAT(only().checkpoints(), ElementsAre(4, 8, 10));
  EXPECT_THAT(Warnings(), HasSubstr("were not kept: seed: 1 -> 2"));
  Must(Order(&Cluster::Resume, "job: 'job-1'"));
  EXPECT_THAT(plan(1).form().checkpoint(), ::testing::EndsWith("step-10"));
  EXPECT_EQ(plan(1).form().spec().seed(), 1);
}

TEST_F(Saving, CountsThatCouldOverflowASumAreRefused) {
  Start();
  worker::v1::Report report = Finish(1);
  report.mutable_trained()->mutable_scores()->set_weight(-1);
  Report(1, report);
  RunAll();
  EXPECT_THAT(only().reason(), HasSubstr("worker w1: its report does not fit"));
}

TEST_F(Saving, ACheckpointAndAnExportOnRequestLeaveTheJobRunning) {
  Start();
  Must(Order(&Cluster::Checkpoint, "job: 'job-1'"));
  RunToStep(6);
  Must(Order(&Cluster::Export, "job: 'job-1'"));
  RunAll();
  EXPECT_THAT(Steps(&v1::Event::checkpoint), ElementsAre(4, 10));
  EXPECT_THAT(Steps(&v1::Event::export_), ElementsAre(6, 10));
  EXPECT_THAT(Order(&Cluster::Checkpoint, "job: 'job-1'"),
              FailsWith(StatusCode::kFailedPrecondition, "has succeeded"));
}

TEST_F(Saving, ACancelledJobExportsItsCheckpointAndStaysCancelled) {
  Start();
  Must(Cancel("job-1"));
  RunAll();
  Must(Order(&Cluster::Export, "job: 'job-1'"));
  RunAll();
  EXPECT_THAT(Steps(&v1::Event::export_), ElementsAre(4));
  EXPECT_EQ(only().state(), v1::JOB_STATE_CANCELLED);
  EXPECT_EQ(only().progress().step(), 4);
}

TEST_F(Saving, ResumingFromAnEarlierStepRetiresTheLaterCheckpointsFirst) {
  Start("checkpoint {every_steps: 4}");
  RunAll();
  EXPECT_THAT(Order(&Cluster::Resume, "job: 'job-1' from_step: 5"),
              IsRefusedWith("one of 4, 8, 10"));
  Must(Order(&Cluster::Resume, "job: 'job-1' from_step: 4 amendment {set {steps: 6}}"));
  RunAll();
  EXPECT_THAT(Steps(&v1::Event::rollback), ElementsAre(4));
  EXPECT_THAT(only().checkpoints(), ElementsAre(4, 6));
}

}  // namespace
}  // namespace halfstep::coordinator
