// Workers and coordinators that come, go, freeze and disagree.

#include "tests/coordinator/fake_world.h"

namespace halfstep::coordinator {
namespace {

using ::testing::ElementsAre;
using testing::FailsWith;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using testing::Must;

class Recovery : public ::testing::Test, protected FakeWorld {
 protected:
  // Returns once they have been asked for step 4.
  std::string Start(int count, const std::string& changes = "") {
    for (int i = 0; i < count; ++i) Join();
    std::string id = Submit(changes);
    RunToStep(4);
    return id;
  }

  void ExpectEveryStepOnce(const std::string& id) {
    RunAll();
    EXPECT_EQ(job(id).state(), v1::JOB_STATE_SUCCEEDED) << job(id).reason();
    EXPECT_THAT(Steps(&v1::Event::attempt), kAllSteps);
    EXPECT_THAT(Steps(&v1::Event::rollback), IsEmpty());
  }

  v1::DivergenceEvent Divergence() const {
    const auto found = std::ranges::find_if(events, &v1::Event::has_divergence);
    return found == events.end() ? v1::DivergenceEvent() : found->divergence();
  }

  static inline const std::vector<int64_t> kAllSteps = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10};
};

// The coordinator.

TEST_F(Recovery, AVerdictThatWasHalfDeliveredIsSentAgain) {
  const std::string id = Start(2);
  workers.at(2).deaf = true;
  RunToStep(5);
  Restart();
  const WorkerId behind = Reconnect(2);
  const WorkerId ahead = Reconnect(1);
  EXPECT_TRUE(plan(behind).form().keep_replica());
  ExpectEveryStepOnce(id);
  EXPECT_EQ(workers.at(behind).applied, kAllSteps);
  EXPECT_EQ(workers.at(ahead).applied, kAllSteps);
}

TEST_F(Recovery, AVerdictThatOnlyOneWorkerRemembersStandsAndGetsItsLineBack) {
  Join();
  Join();
  const std::string id = Submit();
  RunToStep(1);
  workers.at(2).deaf = true;
  RunToStep(2);
  Restart(true);
  EXPECT_THAT(Steps(&v1::Event::attempt), IsEmpty());
  const WorkerId behind = Reconnect(2);
  Reconnect(1);
  ExpectEveryStepOnce(id);
  EXPECT_EQ(workers.at(behind).applied, kAllSteps);
}

TEST_F(Recovery, StepsWhoseLinesWereLostStandAndTheHistorySaysSo) {
  Start(1);
  Restart(true);
  const WorkerId back = Reconnect(1);
  RunAll();
  EXPECT_EQ(workers.at(back).applied, kAllSteps);
  EXPECT_THAT(Warnings(), HasSubstr("attempts 1 to 2 stand"));
}

TEST_F(Recovery, ACheckpointThatIsAheadOfTheHistoryStandsAndTheHistorySaysSo) {
  const std::string id = Start(1, "checkpoint {every_steps: 2}");
  store::v1::Manifest later = disk.begin()->second;
  later.mutable_state()->set_step(3);
  disk[disk.begin()->first.parent_path() / "step-3"] = later;
  Restart(true);
  Join();
  Pass(2 * Timeouts().reconnect);
  RunAll();
  EXPECT_EQ(job(id).state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_THAT(Warnings(), HasSubstr("goes on from step 3, but the lines after step 2 were not"));
}

TEST_F(Recovery, ALoadThatWasNeverComparedIsNotCopied) {
  Join();
  Join();
  const std::string id = Submit("workers {min: 2}");
  Report(1, Finish(1));
  Restart();
  const WorkerId loaded = Reconnect(1);
  const WorkerId other = Reconnect(2);
  EXPECT_FALSE(plan(loaded).form().keep_replica());
  EXPECT_FALSE(plan(other).form().has_peer_rank());
  ExpectEveryStepOnce(id);
}

TEST_F(Recovery, ARestartedCoordinatorWaitsForItsWorkersBeforeItFallsBackOnACheckpoint) {
  const std::string id = Start(2, "checkpoint {every_steps: 2}");
  Restart();
  const WorkerId stranger = Join();
  Pass(Timeouts().reconnect / 2);
  EXPECT_THAT(job(id).reason(), HasSubstr("waiting for w1, w2 to come back"));
  EXPECT_FALSE(workers.at(stranger).plan);
  Pass(Timeouts().reconnect);
  RunToStep(3);
  EXPECT_THAT(Steps(&v1::Event::rollback), ElementsAre(2));
  // What it has kept is from a course that the job has left.
  const WorkerId late = Reconnect(1);
  RunUntil([&] { return workers.at(late).plan.has_value(); });
  EXPECT_FALSE(plan(late).form().keep_replica());
}

TEST_F(Recovery, OnceOneHolderIsBackTheRestGetOnlyAMoment) {
  const std::string id = Start(2);
  Restart();
  Reconnect(2);
  Pass(kRedialGrace);
  ExpectEveryStepOnce(id);
}

// Workers.

TEST_F(Recovery, TheLastWorkerLosesNothingWithItsStream) {
  const std::string id = Start(1);
  Join("cuda");
  Lose(1);
  Pass(kRedialGrace / 2);
  Reconnect(1);
  ExpectEveryStepOnce(id);
}

TEST_F(Recovery, WorkersThatFreezeAHeartbeatApartAllGetTheShortWait) {
  Start(3);
  workers.at(2).silent = true;
  Pass(absl::Seconds(1));
  workers.at(3).silent = true;
  Pass(absl::Seconds(3));
  EXPECT_THAT(Warnings(), HasSubstr("lost worker w2: no heartbeat for 2.5s"));
  EXPECT_THAT(Warnings(), HasSubstr("lost worker w3: no heartbeat for 2.5s"));
}

TEST_F(Recovery, AFrozenWorkerIsNamedFencedOffAndThenCopiesAPeer) {
  const std::string id = Start(2);
  workers.at(2).silent = true;
  const worker::v1::Report overdue = Finish(2);
  Pass(Timeouts().heartbeat + absl::Seconds(1));
  EXPECT_THAT(Warnings(), HasSubstr("lost worker w2: no heartbeat for 2.5s"));
  RunToStep(6);
  const WorkerId woken = Reconnect(2);
  Report(woken, overdue);
  RunUntil([&] { return workers.at(woken).plan.has_value(); });
  EXPECT_TRUE(plan(woken).form().has_peer_rank());
  EXPECT_FALSE(plan(woken).form().keep_replica());
  ExpectEveryStepOnce(id);
}

TEST_F(Recovery, ACoordinatorThatWasFrozenBlamesNoWorker) {
  Start(2);
  now += absl::Hours(1);
  Tell([](Cluster& core, Context& context) { core.OnTick(context); });
  EXPECT_THAT(dismissals, IsEmpty());
}

TEST_F(Recovery, ADeadlineNamesTheStragglerAndNotThoseWhoWaitForIt) {
  const std::string id = Start(3, "workers {stall_seconds: 20}");
  Report(1, Finish(1));
  workers.at(2).heartbeat.set_waiting(true);
  Pass(absl::Seconds(15));
  workers.at(3).heartbeat.set_activity(1);
  Pass(absl::Seconds(15));
  EXPECT_THAT(dismissals, IsEmpty());
  Pass(absl::Seconds(10));
  EXPECT_THAT(Warnings(), HasSubstr("(workers.stall_seconds); waiting for w3\n"));
  ASSERT_EQ(dismissals.size(), 1);
  EXPECT_TRUE(absl::IsDeadlineExceeded(dismissals.at(3)));
  ExpectEveryStepOnce(id);
}

TEST_F(Recovery, BelowItsMinimumAJobWaitsWithItsState) {
  const std::string id = Start(2, "workers {min: 2}");
  Lose(1);
  Pass(absl::Hours(1));
  EXPECT_THAT(job(id).reason(), HasSubstr("waiting for 1 more worker (workers.min is 2)"));
  Join();
  ExpectEveryStepOnce(id);
}

TEST_F(Recovery, ADrainedWorkerGoesAtTheBarrierAndTheLastOneCheckpointsFirst) {
  const std::string id = Start(2);
  Drain(2);
  EXPECT_THAT(dismissals, IsEmpty());
  RunToStep(6);
  Must(dismissals.at(2));
  EXPECT_THAT(job(id).checkpoints(), IsEmpty());
  Drain(1);
  RunAll();
  Must(dismissals.at(1));
  EXPECT_THAT(job(id).checkpoints(), ElementsAre(6));
  Join();
  ExpectEveryStepOnce(id);
  EXPECT_EQ(Warnings(), "");
}

TEST_F(Recovery, TheLastHolderHandsOverToAWorkerThatStays) {
  const std::string id = Start(1, "workers {max: 1}");
  Join();
  Drain(1);
  ExpectEveryStepOnce(id);
  EXPECT_THAT(Steps(&v1::Event::checkpoint), ElementsAre(10));
}

TEST_F(Recovery, AJobGivesUpWhatIsAboveItsMinimumAndGrowsBack) {
  const std::string first = Start(3, "steps: 100");
  const std::string second = Submit("steps: 2 workers {min: 2}");
  EXPECT_THAT(job(second).reason(), HasSubstr("other jobs are giving up the rest"));
  RunUntil([&] { return job(second).state() == v1::JOB_STATE_RUNNING; });
  EXPECT_THAT(job(first).workers(), ElementsAre("w1"));
  RunToStep(50);
  EXPECT_EQ(job(second).state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(job(first).workers_size(), 3);
  EXPECT_THAT(Steps(&v1::Event::rollback), IsEmpty());
}

TEST_F(Recovery, AJoinerWithOtherDataIsTurnedAwayAndTheJobGoesOn) {
  const std::string id = Start(1);
  const WorkerId joiner = Join();
  Report(1, Finish(1));
  Report(1, Finish(1));
  worker::v1::Report report = Finish(joiner);
  report.mutable_formed()->set_data_fingerprint("other");
  Report(joiner, report);
  EXPECT_THAT(Warnings(), HasSubstr("worker w2 cannot join: data.train is not the text"));
  ExpectEveryStepOnce(id);
}

TEST_F(Recovery, AHolderWithNoMemoryToConnectKeepsTheWeightsAndTheJoinerGoes) {
  const std::string id = Start(1);
  Join();
  Report(1, Finish(1));
  ASSERT_TRUE(plan(1).has_form());
  Fail(1, StatusCode::kResourceExhausted);
  EXPECT_THAT(Warnings(), HasSubstr("worker w2 cannot join: worker w1"));
  ExpectEveryStepOnce(id);
}

TEST_F(Recovery, ASlowPathIsWarnedOfOnceWhoeverReportsIt) {
  Start(2);
  for (const WorkerId worker : {1, 2, 1, 2}) {
    worker::v1::Report report = Finish(worker);
    report.add_slow_paths("attention crawls");
    Report(worker, report);
  }
  EXPECT_EQ(Warnings(), "attention crawls\n");
}

TEST_F(Recovery, ACordonOutlastsBothDaemonsUntilItIsLifted) {
  const std::string id = Start(2);
  EXPECT_THAT(Order(&Cluster::Cordon, "worker: 'w9'"), FailsWith(StatusCode::kNotFound, "w9"));
  Must(Order(&Cluster::Cordon, "worker: 'w2'"));
  RunToStep(6);
  Restart();
  Reconnect(1);
  Reconnect(2);
  RunToStep(7);
  EXPECT_THAT(job(id).workers(), ElementsAre("w1"));
  Must(Order(&Cluster::Cordon, "worker: 'w2' lift: true"));
  EXPECT_THAT(job(id).workers(), ElementsAre("w1", "w2"));
  ExpectEveryStepOnce(id);
}

// Replicas.

TEST_F(Recovery, AnOddReplicaThatHadAPartInAnUpdateIsNamedAndTheJobRollsBack) {
  const std::string id = Start(3, "workers {compare_every_steps: 5} checkpoint {every_steps: 3}");
  workers.at(2).digest = 7;
  RunAll();
  EXPECT_EQ(Divergence().step(), 5);
  EXPECT_FALSE(Divergence().repaired());
  ASSERT_EQ(Divergence().replicas_size(), 1);
  EXPECT_EQ(Divergence().replicas(0).worker(), "w2");
  EXPECT_THAT(Steps(&v1::Event::rollback), ElementsAre(3));
  EXPECT_EQ(job(id).state(), v1::JOB_STATE_SUCCEEDED);
}

TEST_F(Recovery, WithNoUpdateSinceTheyAgreedTheOddReplicaIsRepairedInPlace) {
  const std::string id = Start(3, "workers {min: 3 compare_every_steps: 3}");
  Lose(3);
  workers.at(1).digest = 7;
  Join();
  ExpectEveryStepOnce(id);
  EXPECT_TRUE(Divergence().repaired());
  EXPECT_EQ(Divergence().replicas(0).worker(), "w1");
}

TEST_F(Recovery, ReplicasThatDifferReachNoCheckpointAndInTheEndFailTheJob) {
  const std::string id = Start(2, "checkpoint {every_steps: 5}");
  spoil = [&](WorkerId worker, const worker::v1::TrainTask&, worker::v1::Trained&) {
    workers.at(worker).digest = worker;
  };
  RunAll();
  EXPECT_THAT(disk, IsEmpty());
  EXPECT_EQ(Steps(&v1::Event::rollback).size(), kMaxDivergences);
  EXPECT_THAT(job(id).reason(), HasSubstr("--cordon"));
}

}  // namespace
}  // namespace halfstep::coordinator
