// However a job ends, its sound weights are saved, and no worse ones take their place.

#include <gmock/gmock.h>

#include <cmath>

#include "tests/coordinator/fake_world.h"

namespace halfstep::coordinator {
namespace {

using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using testing::IsRefusedWith;
using testing::Must;

class Ending : public ::testing::Test, protected FakeWorld {
 protected:
  void RunUntilTask(bool (worker::v1::Plan::*is_task)() const) {
    RunUntil([&] { return (workers.at(1).plan.value_or(worker::v1::Plan()).*is_task)(); });
  }
  bool Suspend() {
    return Do([](Cluster& core, Context& context) { return core.Suspend(context); });
  }
  const v1::Job& only() const { return job("job-1"); }
};

TEST_F(Ending, AFailedTaskEndsTheJobAfterACheckpointEvenIfTheCoordinatorDies) {
  Start();
  Fail(1, StatusCode::kInvalidArgument);
  Restart();
  Reconnect(1);
  Reconnect(2);
  RunAll();
  EXPECT_EQ(only().state(), v1::JOB_STATE_FAILED);
  EXPECT_EQ(only().reason(), "planted");
  EXPECT_THAT(only().checkpoints(), ElementsAre(3));
}

TEST_F(Ending, WorkersThatCannotReachEachOtherLeaveOneToSaveAlone) {
  Start();
  while (only().workers_size() == 2) Fail(1, StatusCode::kUnavailable);
  RunAll();
  EXPECT_THAT(only().reason(), HasSubstr("keep dying or losing each other"));
  EXPECT_THAT(only().checkpoints(), ElementsAre(3));
}

TEST_F(Ending, WorkersWhoseDataHasChangedStillSaveEvenIfTheCoordinatorDies) {
  Start();
  fingerprint = "other";
  Fail(1, StatusCode::kUnavailable);
  RunUntilTask(&worker::v1::Plan::has_snapshot);
  Restart();
  Reconnect(1);
  Reconnect(2);
  RunAll();
  EXPECT_EQ(only().state(), v1::JOB_STATE_FAILED);
  EXPECT_THAT(only().checkpoints(), ElementsAre(3));
}

TEST_F(Ending, TheBatchThatAJobFailedOnIsTheFirstAfterItsCheckpoint) {
  Start("batch {size: 2 micro_size: 1} model {recompute: true}");
  spoil = [](WorkerId /*id*/, const worker::v1::TrainTask& /*task*/, worker::v1::Trained& trained) {
    trained.set_grad_norm(NAN);
    *trained.mutable_fault() = MakeFault(v1::CAUSE_OUT_OF_MEMORY, "", NAN);
  };
  RunAll();
  EXPECT_THAT(only().checkpoints(), ElementsAre(3));
  EXPECT_EQ(disk.begin()->second.state().cursor(), 6);
}

TEST_F(Ending, ACancellationWaitsForRoomUnlessItIsToldNotTo) {
  for (const bool gives_up : {true, false}) {
    gives_up ? Start() : (Must(Resume("job-1", "")), RunToStep(4));
    Must(Cancel("job-1"));
    for (int tries = 0; tries < 200; ++tries) {
      RunUntilTask(&worker::v1::Plan::has_snapshot);
      Fail(1, StatusCode::kResourceExhausted);
      Report(2, Finish(2));
      Pass(kSaveRetryInterval);
    }
    EXPECT_THAT(only().reason(), HasSubstr("keeps trying"));
    if (gives_up) Must(Cancel("job-1", /*skip_checkpoint=*/true));
    RunAll();
    EXPECT_EQ(only().state(), v1::JOB_STATE_CANCELLED);
    EXPECT_EQ(only().checkpoints_size(), gives_up ? 0 : 1);
  }
}

TEST_F(Ending, ValidationTakesFewerSamplesUntilItFitsOrTheJobIsSaved) {
  Start("data {valid: 'v'} batch {size: 8 micro_size: 4}");
  for (const int micro_size : {4, 2, 1}) {
    RunUntilTask(&worker::v1::Plan::has_evaluate);
    EXPECT_EQ(plan(1).evaluate().micro_size(), micro_size);
    Fail(1, StatusCode::kResourceExhausted);
  }
  RunAll();
  EXPECT_THAT(only().reason(), HasSubstr("validation does not fit"));
  EXPECT_THAT(only().checkpoints(), ElementsAre(10));
}

TEST_F(Ending, ACoordinatorThatStopsSavesFirstSoThatOtherWorkersLoseNoStep) {
  Start("checkpoint {every_steps: 0}");
  EXPECT_EQ(only().activity(), "training");
  EXPECT_FALSE(Suspend());
  RunAll();
  EXPECT_TRUE(Suspend());
  EXPECT_THAT(only().checkpoints(), ElementsAre(4));
  Restart();
  Join();
  Pass(Timeouts().reconnect + absl::Seconds(1));
  RunAll();
  EXPECT_EQ(only().state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(only().activity(), "");
  EXPECT_THAT(Steps(&v1::Event::attempt), ElementsAre(1, 2, 3, 4, 5, 6, 7, 8, 9, 10));
}

TEST_F(Ending, ACoordinatorThatStopsWaitsForRoomForItsCheckpoint) {
  Start("checkpoint {every_steps: 0}");
  EXPECT_FALSE(Suspend());
  RunUntilTask(&worker::v1::Plan::has_snapshot);
  Fail(1, StatusCode::kResourceExhausted);
  Report(2, Finish(2));
  EXPECT_FALSE(Suspend());
  Pass(kSaveRetryInterval);
  RunAll();
  EXPECT_TRUE(Suspend());
  EXPECT_THAT(only().checkpoints(), ElementsAre(4));
}

TEST_F(Ending, ACoordinatorThatStopsWaitsForWorkersThatHaveYetToComeBack) {
  Start("checkpoint {every_steps: 0}");
  Restart();
  EXPECT_FALSE(Suspend());
  Reconnect(1);
  Reconnect(2);
  RunAll();
  EXPECT_TRUE(Suspend());
  EXPECT_THAT(only().checkpoints(), ElementsAre(3));
}

TEST_F(Ending, BrokenWeightsReplaceNeitherTheModelNorTheLastCheckpoint) {
  Start("checkpoint {keep: 1}");
  RunAll();
  // A guess has a loss of 5.
  for (const double loss : {std::nan(""), 1e6, 6.0}) {
    checked_loss = loss;
    Must(Resume("job-1", "steps: 11 checkpoint {keep: 1}"));
    RunAll();
    EXPECT_THAT(only().reason(), HasSubstr("the earlier model stays"));
    EXPECT_EQ(only().exported_step(), 10);
    EXPECT_THAT(only().checkpoints(), ElementsAre(10));
    EXPECT_THAT(Warnings(), HasSubstr("undone-step-11"));
  }
}

TEST_F(Ending, AJobWhoseCheckpointsAreGoneStartsAgainOnlyIfItIsToldTo) {
  Start();
  RunAll();
  std::erase_if(disk, [](const auto& entry) { return entry.first.filename() != "model"; });
  for (int tries = 0; tries < 2; ++tries) {
    Must(Resume("job-1", "steps: 20"));
    EXPECT_THAT(only().reason(), HasSubstr("--from-step 0"));
  }
  Must(Order(&Cluster::Resume, "job: 'job-1' from_step: 0"));
  RunAll();
  EXPECT_EQ(only().state(), v1::JOB_STATE_SUCCEEDED);
}

TEST_F(Ending, AnEarlyStopExportsTheBestAndOtherValidationDataStartsAgain) {
  const std::string settings = "steps: 30 data {valid: 'v'} validate {every_steps: 2 patience: 2} ";
  validation_loss = [](int64_t step) { return std::abs(step - 6); };
  slow_disk = true;
  Start(settings + "checkpoint {keep: 1}");
  RunUntilTask(&worker::v1::Plan::has_export_);
  EXPECT_THAT(plan(1).export_().average(), ElementsAre(EndsWith("step-6")));
  RunAll();
  EXPECT_THAT(only().checkpoints(), ElementsAre(6, 10));
  EXPECT_EQ(std::pair(only().best_checkpoint(), only().exported_step()), std::pair(6L, 6L));

  valid_fingerprint = "harder";
  validation_loss = [](int64_t step) { return 100 - step; };
  Must(Resume("job-1", settings));
  RunAll();
  EXPECT_EQ(std::pair(only().best_checkpoint(), only().exported_step()), std::pair(30L, 30L));
}

TEST_F(Ending, OnlyScheduledCheckpointsAreAveraged) {
  Start("steps: 12 checkpoint {every_steps: 4 average_last: 3}");
  for (const int64_t step : {9, 10, 11}) {
    RunToStep(step);
    Must(Order(&Cluster::Checkpoint, "job: 'job-1'"));
  }
  RunUntilTask(&worker::v1::Plan::has_export_);
  EXPECT_THAT(plan(1).export_().average(),
              ElementsAre(EndsWith("step-12"), EndsWith("step-8"), EndsWith("step-4")));
}

TEST_F(Ending, AnUpdateThatDiffersIsFoundBeforeTheNextIsApplied) {
  for (const bool knows : {false, true}) {
    knows ? (Must(Order(&Cluster::Resume, "job: 'job-1' from_step: 0")), RunToStep(4)) : Start();
    events.clear();
    workers.at(1).update_checksum = 1;
    workers.at(2).update_checksum = 2;
    workers.at(2).damaged = knows;
    RunAll();
    EXPECT_THAT(Steps(&v1::Event::divergence), ElementsAre(3));
    EXPECT_EQ(events.front().divergence().replicas_size(), knows ? 1 : 2);
    EXPECT_THAT(Steps(&v1::Event::rollback), ElementsAre(0));
  }
}

TEST_F(Ending, TheStepsThatALostReplicaWasNotCheckedForAreNamed) {
  Start();
  workers.at(1).update_checksum = workers.at(2).update_checksum = 1;
  RunToStep(7);
  Lose(2);
  EXPECT_THAT(
      Warnings(),
      HasSubstr("lost worker w2; its weights were last compared with the others' at step 5"));
}

TEST_F(Ending, ANameThatCouldMeanTwoJobsEndsAndRemovesNeither) {
  Submit("name: 'twin'");
  Submit("name: 'twin'");
  Submit("name: 'job-1'");
  for (const char* name : {"twin", "job-1"}) EXPECT_THAT(Cancel(name), IsRefusedWith("could mean"));
  Must(Cancel("id:job-1"));
  Must(Cancel("twin"));
  EXPECT_THAT(Order(&Cluster::Delete, "job: 'twin'"), IsRefusedWith("as id:job-2 or id:job-1"));
  EXPECT_THAT(Order(&Cluster::Delete, "job: 'job-1'"), IsRefusedWith("could mean job-1 or job-3"));
  Must(Order(&Cluster::Delete, "job: 'id:job-1'"));
  Must(Order(&Cluster::Delete, "job: 'twin'"));
  EXPECT_THAT(job("job-3").checkpoints(), IsEmpty());
}

}  // namespace
}  // namespace halfstep::coordinator
