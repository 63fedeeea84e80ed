// Spikes, wrong arithmetic, stragglers and frozen workers, and the account of a job's time.

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "common/spec/goodput.h"
#include "tests/coordinator/fake_world.h"

namespace halfstep::coordinator {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using worker::v1::TrainTask;

class QuietFault : public ::testing::Test, public FakeWorld {
 protected:
  // Trains for 150 steps of 12 samples, with `change` made to otherwise healthy reports.
  void Begin(int count, const std::string& settings,
             const std::function<void(WorkerId, const TrainTask&, worker::v1::Trained&)>& change) {
    spoil = [this, change](WorkerId id, const TrainTask& task, worker::v1::Trained& trained) {
      now += absl::Milliseconds(20);
      trained.mutable_scores()->set_weight(1);
      trained.mutable_scores()->set_loss_sum(2);
      trained.set_grad_norm(1);
      trained.set_own_norm(1);
      trained.mutable_timings()->set_operations(1);
      trained.mutable_timings()->set_forward_seconds(0.01);
      change(id, task, trained);
    };
    for (int i = 0; i < count; ++i) Join();
    Submit("steps: 150 batch {size: 12 micro_size: 1} checkpoint {every_steps: 25 keep: 1} " +
           settings);
  }

  std::vector<std::string> Blames() const {
    std::vector<std::string> blames;
    for (const v1::Event& event : events) {
      const v1::MiscalculationEvent& blame = event.miscalculation();
      if (event.has_miscalculation())
        blames.push_back(fmt::format("{} {}", blame.action(), fmt::join(blame.workers(), " ")));
      if (event.has_straggler())
        blames.push_back(event.straggler().action() + " " + event.straggler().worker());
    }
    return blames;
  }
  std::string NameOf(WorkerId id) const { return workers.at(id).hello.worker().name(); }
  const v1::Job& view() const { return job("job-1"); }
};

constexpr int64_t kBadSample = int64_t{12} * 39;  // The first of step 40.

TEST_F(QuietFault, ASpikeIsRepeatedAndThenAppliedAsDealtWithACheckpointKeptUntilTheLossIsBack) {
  std::vector<int> rotations;
  Begin(3, "", [&](WorkerId id, const TrainTask& task, worker::v1::Trained& trained) {
    if (task.step() == 40 && id == 1) rotations.push_back(task.rotation());
    if (task.step() == 40) trained.set_grad_norm(30);
    if (task.step() > 40 && task.step() < 80) trained.mutable_scores()->set_loss_sum(2.2);
  });
  RunToStep(80);
  EXPECT_THAT(view().checkpoints(), ElementsAre(39, 75));
  RunAll();
  EXPECT_THAT(rotations, ElementsAre(0, 2, 0));
  EXPECT_THAT(Steps(&v1::Event::spike), ElementsAre(40));
  EXPECT_THAT(Steps(&v1::Event::spike_outcome), ElementsAre(89));
  EXPECT_THAT(view().checkpoints(), Not(Contains(39)));
  EXPECT_EQ(view().progress().attempt(), 150);
}

TEST_F(QuietFault, ARunThatDivergesGoesBackAndPassesOverTheBatchThroughARestart) {
  bool spoilt = false;
  Begin(1, "spikes {action: 'rollback' patience: 5}",
        [&](WorkerId, const TrainTask& task, worker::v1::Trained& trained) {
          if (task.step() == 40) spoilt = task.first_sample() == kBadSample;
          if (task.step() == 40 && spoilt) trained.set_grad_norm(30);
          if (task.step() > 40 && spoilt) trained.mutable_scores()->set_loss_sum(2.2);
        });
  RunToStep(43);
  Restart();
  Reconnect(1);
  RunAll();
  EXPECT_THAT(Steps(&v1::Event::spike_outcome), ElementsAre(45));
  EXPECT_THAT(Steps(&v1::Event::rollback), ElementsAre(39));
  EXPECT_EQ(view().state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(view().progress().loss(), 2);
}

TEST_F(QuietFault, RollbacksThatGetNoFurtherEndTheJobWithTheWayOut) {
  Begin(1, "spikes {action: 'rollback' patience: 5}",
        [](WorkerId, const TrainTask& task, worker::v1::Trained& trained) {
          if (task.step() >= 40) trained.mutable_scores()->set_loss_sum(9);
        });
  RunAll();
  EXPECT_THAT(Steps(&v1::Event::rollback), ElementsAre(39, 39, 39));
  EXPECT_THAT(view().reason(), HasSubstr("diverges, even after 3 rollbacks"));
  EXPECT_THAT(view().reason(), HasSubstr("lower optimizer.lr"));
}

TEST_F(QuietFault, SkippingGivesUpOnceTheWeightsAreToBlame) {
  Begin(1, "spikes {action: 'skip'}",
        [](WorkerId, const TrainTask& task, worker::v1::Trained& trained) {
          if (task.step() >= 40) trained.set_grad_norm(1e6);
        });
  RunAll();
  EXPECT_EQ(view().progress().attempt(), 158);
}

TEST_F(QuietFault, AWorkerThatIsAPercentOffIsCordonedAtTheFirstAudit) {
  Begin(4, "workers {audit_every_steps: 30}",
        [](WorkerId id, const TrainTask&, worker::v1::Trained& trained) {
          if (id == 2) trained.set_own_norm(1.01);
        });
  RunAll();
  EXPECT_THAT(Steps(&v1::Event::miscalculation), ElementsAre(30));
  EXPECT_THAT(Blames(), ElementsAre("cordoned " + NameOf(2)));
  EXPECT_TRUE(cluster().ListWorkers().workers(1).cordoned());
  EXPECT_EQ(workers.at(2).applied.back(), 29);
  EXPECT_EQ(view().state(), v1::JOB_STATE_SUCCEEDED);
}

TEST_F(QuietFault, HealthyWorkersRepeatOneMicroBatchAndNeverAWholeStep) {
  std::vector<std::tuple<int64_t, bool, int>> tasks;
  Begin(3, "workers {audit_every_steps: 70}",
        [&](WorkerId id, const TrainTask& task, worker::v1::Trained&) {
          if (id == 1 && task.step() % 70 == 0)
            tasks.emplace_back(task.step(), task.is_spot_check(), task.rotation());
        });
  RunAll();
  using Task = std::tuple<int64_t, bool, int>;
  EXPECT_THAT(tasks, ElementsAre(Task(70, true, 0), Task(70, false, 0), Task(140, true, 0),
                                 Task(140, false, 0)));
  EXPECT_EQ(view().progress().attempt(), 150);
}

TEST_F(QuietFault, AnotherKindOfDeviceIsOnlyASuspect) {
  Begin(3, "workers {audit_every_steps: 100}",
        [](WorkerId id, const TrainTask&, worker::v1::Trained& trained) {
          if (id == 4) trained.set_own_norm(1.01);
        });
  Lose(3);
  worker::v1::Hello hello = workers.at(1).hello;
  hello.mutable_worker()->set_name("other");
  hello.mutable_worker()->set_device("another");
  Connect({.hello = hello});
  RunAll();
  EXPECT_THAT(Blames(), ElementsAre("unsettled other"));
}

TEST_F(QuietFault, TwoWorkersThatAreFarApartAreBothNamedAndNothingIsApplied) {
  Begin(2, "", [](WorkerId id, const TrainTask& task, worker::v1::Trained& trained) {
    if (id == 2 && task.step() >= 7) trained.set_own_norm(10);
  });
  RunAll();
  EXPECT_THAT(Blames(), ElementsAre("unsettled " + NameOf(1) + " " + NameOf(2)));
  EXPECT_EQ(view().state(), v1::JOB_STATE_FAILED);
  EXPECT_THAT(view().checkpoints(), ElementsAre(6));
}

TEST_F(QuietFault, WorkThatChangesOnEveryWorkerAtOnceIsNobodysFault) {
  int calls = 0;
  Begin(3, "workers {audit_every_steps: 100}",
        [&](WorkerId id, const TrainTask& task, worker::v1::Trained& trained) {
          if (task.is_spot_check() ? id == 1 : task.step() == 100 && calls++ < 3)
            trained.set_own_norm(1.5);
        });
  RunAll();
  EXPECT_THAT(Blames(), IsEmpty());
  EXPECT_THAT(Warnings(), HasSubstr("vary by 50%"));
}

TEST(Audit, BlamesNobodyForNoiseAndFindsAPercentAboveIt) {
  std::mt19937_64 random(1);
  std::normal_distribution<double> normal;
  const auto audit = [&](double noise, double error) {
    std::vector<AuditRound> rounds;
    for (const int rotation : {0, 2, 2, 1, 1, 0}) {
      AuditRound& round = rounds.emplace_back(AuditRound{.rotation = rotation});
      for (int rank = 0; rank < 3; ++rank)
        round.results.push_back(
            {(1 + (rank + rotation) % 3) * (rank == 1 ? error : 1) * (1 + noise * normal(random)),
             2});
    }
    return CompareRounds(rounds, 3);
  };
  for (int trial = 0; trial < 20'000; ++trial) {
    const AuditFinding finding = audit(std::pow(10, -1 - trial % 4), 1);
    ASSERT_TRUE(finding.agrees() || finding.is_noisy) << trial;
  }
  for (int trial = 0; trial < 200; ++trial) {
    const AuditFinding finding = audit(5e-6, 1.01);
    ASSERT_FALSE(finding.is_noisy);
    ASSERT_THAT(finding.outvoted, ElementsAre(1));
  }
}

TEST_F(QuietFault, ASharedOrPassingSlowdownOrMoreWorkRaisesNoAlarm) {
  Begin(3, "", [](WorkerId id, const TrainTask& task, worker::v1::Trained& trained) {
    const double work = id == 1 ? 4 : 1;
    const double pace = (task.step() > 60 ? 5 : 1) * (id == 2 && task.step() < 45 ? 3 : 1);
    trained.mutable_timings()->set_operations(work);
    trained.mutable_timings()->set_forward_seconds(0.01 * work * pace);
  });
  RunAll();
  EXPECT_THAT(Blames(), IsEmpty());
}

TEST_F(QuietFault, AStragglerIsDealtLessUnderAnExactSumAndThenSwappedForAFreeWorker) {
  Begin(3, "precision {reduce: 'exact'} workers {max: 3}",
        [](WorkerId id, const TrainTask&, worker::v1::Trained& trained) {
          if (id == 2) trained.mutable_timings()->set_forward_seconds(0.025);
        });
  RunToStep(100);
  EXPECT_THAT(plan(1).train().share_ends(), ElementsAre(5, 7, 12));
  const WorkerId spare = Join();
  RunToStep(120);
  EXPECT_THAT(Blames(), ElementsAre("relieved " + NameOf(2), "replaced " + NameOf(2)));
  EXPECT_THAT(view().workers(), ElementsAre(NameOf(1), NameOf(3), NameOf(spare)));
  EXPECT_THAT(plan(1).train().share_ends(), IsEmpty());
}

TEST_F(QuietFault, AFrozenWorkerGoesInUnderThreeSecondsIfAnotherHasItsState) {
  Start();
  workers.at(2).silent = true;
  Pass(absl::Seconds(2));
  EXPECT_THAT(dismissals, IsEmpty());
  Pass(absl::Seconds(1));
  EXPECT_THAT(Warnings(), HasSubstr("no heartbeat for 2.5s"));
}

TEST_F(QuietFault, OneThatHasTheOnlyCopyOfAShardGetsTheWholeTimeout) {
  Start("workers {shard_optimizer: true}");
  workers.at(2).silent = true;
  Pass(absl::Seconds(9));
  EXPECT_THAT(dismissals, IsEmpty());
}

TEST_F(QuietFault, CopiesOfAShardAreOnDifferentNodesAndOutlastOne) {
  for (const char* node : {"a", "b", "a", "b"}) Join("cpu", node);
  Submit("workers {shard_optimizer: true}");
  EXPECT_THAT(plan(1).form().shards(), ElementsAre(0, 1, 0, 1));
  EXPECT_EQ(plan(3).form().rank(), 1);
  RunToStep(4);
  Lose(2);
  Lose(4);
  RunAll();
  EXPECT_THAT(Steps(&v1::Event::rollback), IsEmpty());
  EXPECT_EQ(job("job-1").state(), v1::JOB_STATE_SUCCEEDED);
}

TEST_F(QuietFault, TheLossOfManyWorkersAtOnceCostsOneGeneration) {
  for (int i = 0; i < 100; ++i) Join();
  Submit("workers {max: 100}");
  Pass(absl::Seconds(2));
  RunToStep(4);
  for (WorkerId id = 91; id <= 100; ++id) Lose(id);
  Pass(absl::Seconds(2));
  EXPECT_EQ(plan(1).id().generation(), 2);
  EXPECT_EQ(plan(1).form().size(), 90);
}

TEST_F(QuietFault, EverySecondOfAJobIsCountedOnceAlsoThroughARestart) {
  const absl::Time submitted = now;
  Begin(0, "workers {audit_every_steps: 10}",
        [](WorkerId id, const TrainTask&, worker::v1::Trained& trained) {
          if (id == 2) trained.mutable_timings()->set_forward_seconds(0.012);
        });
  Pass(absl::Seconds(7));
  Join();
  Join();
  RunToStep(100);
  Restart();
  now += absl::Seconds(3);
  Reconnect(1);
  Reconnect(2);
  RunAll();
  const v1::Goodput& goodput = view().progress().goodput();
  double total = 0;
  for (const auto& [part, seconds] : PartsOf(goodput)) total += seconds;
  EXPECT_NEAR(total, absl::ToDoubleSeconds(now - submitted), 1e-6);
  EXPECT_NEAR(goodput.queue_seconds(), 7, 1e-6);
  EXPECT_NEAR(goodput.recovery_seconds(), 3, 0.05);
  EXPECT_NEAR(goodput.retry_seconds(), 15 * 0.04, 1e-6);
  EXPECT_NEAR(goodput.straggler_seconds(), 99 * 0.002, 1e-6);
  EXPECT_EQ(events.back().state().goodput().training_seconds(), goodput.training_seconds());
}

}  // namespace
}  // namespace halfstep::coordinator
