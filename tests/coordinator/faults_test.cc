// What a job does about faults that no scale can cure, and what the cluster does beside jobs.

#include <cmath>

#include "tests/coordinator/fake_world.h"

namespace halfstep::coordinator {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::Must;

void Plant(v1::Cause cause, worker::v1::Trained& trained) {
  trained.set_grad_norm(NAN);
  trained.mutable_fault()->set_cause(cause);
  trained.mutable_fault()->set_tensor("h.1.mlp");
  trained.mutable_fault()->set_magnitude(INFINITY);
  trained.mutable_fault()->add_involved()->set_file("train.txt");
}

class Faults : public ::testing::Test, protected FakeWorld {
 protected:
  // Rank 1 has a fault in the attempts that `when` picks.
  template <typename When>
  std::string Start(const std::string& changes, v1::Cause cause, When when) {
    Join();
    const WorkerId second = Join();
    spoil = [=, this](WorkerId id, const worker::v1::TrainTask& task,
                      worker::v1::Trained& trained) {
      if (id == second) tasks.push_back(task);
      if (id % 2 == 0 && when(task)) Plant(cause, trained);
    };
    return Submit(changes);
  }

  std::vector<v1::AttemptEvent> Unapplied() const {
    std::vector<v1::AttemptEvent> attempts;
    for (const v1::Event& event : events) {
      if (event.attempt().has_cause()) attempts.push_back(event.attempt());
    }
    return attempts;
  }

  std::vector<worker::v1::TrainTask> tasks;
};

TEST_F(Faults, ABadBatchIsRepeatedOnOtherRanksRunInFp32AndThenPassedOver) {
  const std::string id =
      Start("", v1::CAUSE_FORWARD_OVERFLOW,
            [](const worker::v1::TrainTask& task) { return task.first_sample() == 32; });
  RunAll();
  std::vector<std::string> told;
  for (const worker::v1::TrainTask& task : std::span(tasks).subspan(2, 4))
    told.push_back(fmt::format("{} {} {} {}", task.first_sample(), task.recipe(), task.loss_scale(),
                               task.rotation()));
  EXPECT_THAT(told,
              ElementsAre("32 fp16 65536 0", "32 fp16 65536 1", "32 fp32 1 1", "48 fp16 65536 0"));
  const v1::AttemptEvent skipped = Unapplied().at(2);
  EXPECT_EQ(skipped.verdict(), v1::VERDICT_SKIP);
  EXPECT_EQ(std::tuple(skipped.batch().first(), skipped.batch().count(), skipped.worker()),
            std::tuple(32, 16, "w2"));
  EXPECT_EQ(skipped.batch().involved(0).file(), "train.txt");
  EXPECT_EQ(job(id).state(), v1::JOB_STATE_SUCCEEDED);
}

TEST_F(Faults, OnlyAFaultThatStaysWithItsRankBlamesTheWorker) {
  Start("", v1::CAUSE_FORWARD_NAN,
        [](const worker::v1::TrainTask& task) { return task.attempt() <= 2; });
  RunAll();
  EXPECT_THAT(Unapplied().at(0).advice(), HasSubstr("look at the samples"));
  EXPECT_THAT(Unapplied().at(1).advice(), HasSubstr("stayed with w2"));
}

TEST_F(Faults, ARecipeWithoutMastersHasNoStepInFp32) {
  Start("precision {recipe: 'fp16_lean'}", v1::CAUSE_FORWARD_NAN,
        [](const worker::v1::TrainTask& task) { return task.first_sample() == 0; });
  RunAll();
  ASSERT_EQ(Unapplied().size(), 2);
  EXPECT_EQ(Unapplied()[1].verdict(), v1::VERDICT_SKIP);
}

TEST_F(Faults, LastingTroubleRollsBackABoundedNumberOfTimesAndThenFails) {
  const std::string id =
      Start("steps: 100 checkpoint {every_steps: 10}", v1::CAUSE_FORWARD_OVERFLOW,
            [](const worker::v1::TrainTask& task) { return task.step() > 35; });
  RunAll();
  EXPECT_THAT(Steps(&v1::Event::rollback), ElementsAre(30, 20, 30));
  EXPECT_EQ(job(id).state(), v1::JOB_STATE_FAILED);
  EXPECT_THAT(job(id).reason(),
              ::testing::ContainsRegex(
                  "after 3 rollbacks.*forward_overflow.*h.1.mlp.*rank 1 .w2.*train.txt"));
  // No number is used twice, and no batch that was passed over comes again.
  std::set<int64_t> passed_over;
  int64_t last = 0;
  for (const v1::Event& event : events) {
    if (!event.has_attempt()) continue;
    const worker::v1::TrainTask& task = tasks.at(last);
    EXPECT_EQ(task.attempt(), ++last);
    EXPECT_FALSE(passed_over.contains(task.first_sample()));
    if (event.attempt().verdict() == v1::VERDICT_SKIP) passed_over.insert(task.first_sample());
  }
}

TEST_F(Faults, TheLastHealthyCheckpointIsKeptAndARollbackRetiresTheLaterOnes) {
  const std::string id = Start("steps: 200 checkpoint {every_steps: 20 keep: 1}",
                               v1::CAUSE_FORWARD_OVERFLOW, [](const worker::v1::TrainTask& task) {
                                 return task.step() > 25 && task.recipe() == "fp16";
                               });
  RunUntil([&] { return !Steps(&v1::Event::rollback).empty(); });
  EXPECT_THAT(Steps(&v1::Event::checkpoint), ElementsAre(20, 40, 60));
  EXPECT_THAT(job(id).checkpoints(), ElementsAre(20));
  EXPECT_EQ(disk.size(), 1);
}

TEST_F(Faults, ARollbackNeverUndoesWhatTheJobHadWhenItWasResumed) {
  const std::string id = Start("steps: 20 checkpoint {every_steps: 10}", v1::CAUSE_FORWARD_OVERFLOW,
                               [](const worker::v1::TrainTask& task) { return task.step() > 23; });
  RunAll();
  Must(Resume(id, "steps: 40"));
  RunAll();
  EXPECT_THAT(Steps(&v1::Event::rollback), ElementsAre(20, 20, 20));
  EXPECT_THAT(job(id).checkpoints(), ElementsAre(10, 20));
  // It passes over only what it would otherwise have trained on: three steps, twice.
  for (const v1::Event& event : events) {
    if (!event.rollback().has_passed_over()) continue;
    EXPECT_GE(event.rollback().passed_over().first(), 20 * 16);
    EXPECT_EQ(event.rollback().passed_over().count(), 3 * 16);
  }
}

TEST_F(Faults, ABadWeightRollsBackAtOnceAndTheCountOutlivesTheCoordinator) {
  const std::string id = Start("checkpoint {every_steps: 4}", v1::CAUSE_NON_FINITE_WEIGHT,
                               [](const worker::v1::TrainTask& task) { return task.step() == 6; });
  RunUntil([&] { return !Steps(&v1::Event::rollback).empty(); });
  EXPECT_EQ(Unapplied().size(), 1);
  Restart();
  Reconnect(1);
  Reconnect(2);
  RunAll();
  EXPECT_THAT(Steps(&v1::Event::rollback), ElementsAre(4, 4, 4));
  EXPECT_EQ(job(id).state(), v1::JOB_STATE_FAILED);
}

TEST_F(Faults, AScaleAtItsFloorFailsWithCauseTensorWorkerAndBatchAndShowsNoSpeed) {
  const std::string id = Start("loss_scale {policy: 'static'}", v1::CAUSE_GRADIENT_OVERFLOW,
                               [this](const worker::v1::TrainTask& /*task*/) {
                                 now += absl::Seconds(1);
                                 return true;
                               });
  RunAll();
  EXPECT_EQ(job(id).reason(),
            "step 1 failed on 50 batches in a row, at loss scale 65536: gradient_overflow: the "
            "gradient of h.1.mlp is not finite on rank 1 (w2), "
            "in samples 784 to 799 of the stream, among them train.txt at byte 0; lower "
            "loss_scale.initial, or set loss_scale.policy to adaptive");
  EXPECT_TRUE(job(id).progress().has_tokens_per_second());
  EXPECT_EQ(job(id).progress().tokens_per_second(), 0);
}

TEST_F(Faults, RunningOutOfMemoryHalvesTheMicroBatchAndCostsNothing) {
  const std::string id = Start("", v1::CAUSE_OUT_OF_MEMORY, [](const worker::v1::TrainTask& task) {
    return task.micro_size() > 2;
  });
  RunAll();
  EXPECT_EQ(job(id).state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(job(id).spec().batch().micro_size(), 2);
  EXPECT_EQ(std::tuple(tasks.at(2).first_sample(), tasks[2].loss_scale(), tasks[2].rotation()),
            std::tuple(0, 65536, 0));
}

TEST_F(Faults, AnExactSumIsNotRegroupedToSaveMemory) {
  const std::string id = Start("precision {reduce: 'exact'}", v1::CAUSE_OUT_OF_MEMORY,
                               [](const worker::v1::TrainTask&) { return true; });
  RunAll();
  ASSERT_EQ(tasks.size(), 2);
  EXPECT_EQ(std::tuple(tasks[0].recompute(), tasks[1].recompute(), tasks[1].micro_size()),
            std::tuple(false, true, tasks[0].micro_size()));
  EXPECT_THAT(job(id).reason(), HasSubstr("does not fit"));
}

TEST_F(Faults, TheEngineSaysWhatWouldSaveMemory) {
  Join();
  spoil = [](WorkerId /*id*/, const worker::v1::TrainTask& /*task*/, worker::v1::Trained& trained) {
    testing::MergeText("cause: CAUSE_OUT_OF_MEMORY advice: 'use less' settings: 'a=1'",
                       *trained.mutable_fault());
  };
  const std::string id = Submit();
  RunAll();
  EXPECT_THAT(job(id).reason(), ::testing::EndsWith("; use less"));
  EXPECT_THAT(events.back().state().recovery().set(), ::testing::ElementsAre("a=1"));
}

TEST_F(Faults, AWrongSumFailsTheJob) {
  const std::string id =
      Start("", v1::CAUSE_REDUCE_MISMATCH, [](const worker::v1::TrainTask&) { return true; });
  RunAll();
  EXPECT_THAT(job(id).reason(), HasSubstr("step 1 failed precision.reduce_check"));
}

TEST_F(Faults, ADrillOnARankThatIsNotThereIsReported) {
  Join();
  Submit("drills {fault: 'forward_nan' attempts: 2 rank: 3}");
  RunAll();
  EXPECT_THAT(events, ::testing::Contains(::testing::ResultOf(
                          [](const v1::Event& event) { return event.warning().message(); },
                          HasSubstr("attempt 2 did not fire"))));
}

TEST_F(Faults, DrillsAfterTheLastAttemptAreReportedOnce) {
  Join();
  const std::string id = Submit("steps: 4 drills {fault: 'forward_nan' attempts: [90, 4, 5]}");
  RunAll();
  EXPECT_EQ(job(id).state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_THAT(
      events,
      ::testing::Contains(
          ::testing::ResultOf(
              [](const v1::Event& event) { return event.warning().message(); },
              HasSubstr("from attempt 5 on did not fire, since the job ended at attempt 4")))
          .Times(1));
}

TEST_F(Faults, ADrillAtTheLastAttemptLeavesNoWarning) {
  Join();
  const std::string id = Submit("steps: 4 drills {fault: 'forward_nan' attempts: 4}");
  RunAll();
  EXPECT_EQ(job(id).state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_THAT(Warnings(), ::testing::Not(HasSubstr("did not fire")));
}

TEST(Protocols, AWorkerOfAnyOtherVersionIsToldSo) {
  FakeWorld world;
  for (const int version : {kProtocolVersion - 1, kProtocolVersion + 1}) {
    worker::v1::Hello hello;
    hello.set_protocol_version(version);
    const Status status = world.Do([&](Cluster& cluster, Context& context) {
      return cluster.OnWorkerJoined(context, 1, hello, "");
    });
    EXPECT_TRUE(absl::IsFailedPrecondition(status));
    EXPECT_THAT(Message(status), HasSubstr(fmt::format("speaks protocol {}, and the coordinator {}",
                                                       version, kProtocolVersion)));
  }
  EXPECT_EQ(world.cluster().ListWorkers().workers_size(), 0);
}

TEST(ProbeRunner, BorrowAFreeWorkerAndGiveItBack) {
  FakeWorld world;
  v1::Probe probe;
  *probe.mutable_spec() = testing::SpecWith();
  probe.mutable_bench();
  const auto start = [&] {
    return world.Do(
        [&](Cluster& cluster, Context& context) { return cluster.StartProbe(context, probe); });
  };
  const auto peek = [&](int64_t number) {
    return world.Do([&](Cluster& cluster, Context&) { return cluster.probes().Peek(number); });
  };
  EXPECT_TRUE(absl::IsFailedPrecondition(start().status()));
  const WorkerId worker = world.Join();
  const int64_t first = Must(start());
  EXPECT_TRUE(absl::IsFailedPrecondition(start().status()));
  const std::string id = world.Submit();
  EXPECT_EQ(world.job(id).state(), v1::JOB_STATE_QUEUED);
  EXPECT_FALSE(peek(first));
  world.RunAll();
  EXPECT_EQ(Must(peek(first).value()).worker(), "w1");
  EXPECT_EQ(world.job(id).state(), v1::JOB_STATE_SUCCEEDED);
  const int64_t second = Must(start());
  world.Lose(worker);
  EXPECT_THAT(peek(second).value(), testing::FailsWith(StatusCode::kAborted, "w1 was lost"));
}

}  // namespace
}  // namespace halfstep::coordinator
