// Priorities, owners and their limits.

#include <random>

#include "tests/coordinator/fake_world.h"

namespace halfstep::coordinator {
namespace {

class SharingTest : public ::testing::Test, public FakeWorld {
 protected:
  void JoinSome(int count) {
    for (int i = 0; i < count; ++i) Join();
  }
  std::string SubmitAs(const std::string& name, const std::string& changes) {
    owner = name;
    return Submit(changes);
  }
  void RunFor(int answers) {
    RunUntil([&] { return answers-- == 0; });
  }
  int WorkersOf(const std::string& name) const {
    int count = 0;
    for (const v1::Job* one : cluster().jobs().AllJobs())
      count += one->owner() == name ? one->workers_size() : 0;
    return count;
  }
  bool AnyRolledBack() const { return !Steps(&v1::Event::rollback).empty(); }
};

TEST_F(SharingTest, AHigherJobTakesEveryWorkerAndTheLowerLosesNoStep) {
  JoinSome(2);
  const std::string low = Submit("steps: 20 workers {min: 2} checkpoint {every_steps: 0}");
  RunToStep(5);
  const std::string high = Submit("priority: 1 steps: 3 workers {min: 2}");
  RunUntil([&] { return job(high).state() == v1::JOB_STATE_RUNNING; });
  EXPECT_EQ(job(low).state(), v1::JOB_STATE_QUEUED);
  EXPECT_THAT(job(low).checkpoints(), ::testing::ElementsAre(job(low).progress().step()));
  EXPECT_LE(job(low).progress().step(), 6);
  RunAll();
  EXPECT_EQ(job(low).state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(workers.at(1).applied.size(), 23);
  EXPECT_EQ(Steps(&v1::Event::preemption).size(), 1);
  EXPECT_FALSE(AnyRolledBack());
}

TEST_F(SharingTest, AHigherJobFirstTakesWhatALowerHasAboveItsMinimum) {
  JoinSome(3);
  const std::string low = Submit("steps: 1000");
  RunToStep(2);
  const std::string high = Submit("priority: 1 steps: 1000");
  RunFor(100);
  EXPECT_EQ(job(low).workers_size(), 1);
  EXPECT_EQ(job(high).workers_size(), 2);
}

TEST_F(SharingTest, NoJobIsEvictedForItsEqualNorForOneThatStillCouldNotRun) {
  JoinSome(2);
  const std::string first = Submit("steps: 1000 workers {min: 2}");
  RunToStep(2);
  Submit("workers {min: 2}");
  Submit("priority: 9 workers {min: 3}");
  RunFor(100);
  EXPECT_EQ(job(first).workers_size(), 2);
  EXPECT_TRUE(Steps(&v1::Event::preemption).empty());
}

TEST_F(SharingTest, AnOwnerChangesOnlyTheirOwnJobsAndTheHistorySaysWho) {
  const std::string id = SubmitAs("ana", "");
  owner = "bo";
  EXPECT_THAT(Cancel(id), testing::FailsWith(StatusCode::kPermissionDenied, "ana"));
  EXPECT_THAT(TrySubmit("", "", "users/ana/run"),
              testing::FailsWith(StatusCode::kPermissionDenied, "users/bo"));
  Restart();
  owner = "ana";
  testing::Must(Cancel(id));
  const auto command = std::ranges::find_if(events, &v1::Event::has_command);
  ASSERT_NE(command, events.end());
  EXPECT_EQ(command->command().by(), "ana");
}

TEST_F(SharingTest, ALimitHoldsForASubmitAndForAChange) {
  limits = {.workers = {{"*", 2}}, .priority = {{"*", 0}, {"ana", 5}}};
  Restart();
  SubmitAs("ana", "priority: 5");
  const std::string id = SubmitAs("bo", "");
  const auto refusal = testing::FailsWith(StatusCode::kInvalidArgument, "the limit for bo");
  EXPECT_THAT(TrySubmit("priority: 1"), refusal);
  EXPECT_THAT(TrySubmit("workers {min: 3}"), refusal);
  EXPECT_THAT(Order(&Cluster::Update, "job: '" + id + "' amendment {set {priority: 1}}"), refusal);
}

TEST(Sharing, AnyMixOfJobsKeepsToTheLimitsLosesNoStepAndEnds) {
  struct World : SharingTest {
    void TestBody() override {}
    void Play(std::mt19937 random) {
      limits.workers = {{"ana", 2}, {"bo", 3}};
      Restart();
      JoinSome(3 + static_cast<int>(random() % 4));
      std::vector<std::string> ids;
      for (int i = 0; i < 6; ++i) {
        const char* name = std::array{"ana", "bo", ""}[random() % 3];
        const auto priority = random() % 3;
        ids.push_back(SubmitAs(
            name, fmt::format("priority: {} workers {{min: {}}}", priority, 1 + random() % 2)));
        for (auto answers = random() % 30; answers > 0; --answers) {
          RunFor(1);
          ASSERT_LE(WorkersOf("ana"), 2);
          ASSERT_LE(WorkersOf("bo"), 3);
        }
      }
      RunAll();
      for (const std::string& id : ids) ASSERT_EQ(job(id).state(), v1::JOB_STATE_SUCCEEDED);
      ASSERT_FALSE(AnyRolledBack());
      ASSERT_EQ(Steps(&v1::Event::attempt).size(), 60);
    }
  };
  for (unsigned seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    World().Play(std::mt19937(seed));
  }
}

}  // namespace
}  // namespace halfstep::coordinator
