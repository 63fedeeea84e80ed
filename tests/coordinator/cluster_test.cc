#include "tests/coordinator/fake_world.h"

namespace halfstep::coordinator {
namespace {

using ::testing::ElementsAre;
using testing::FailsWith;
using ::testing::HasSubstr;
using testing::IsRefusedWith;
using testing::Must;

class ClusterTest : public ::testing::Test, public FakeWorld {};

TEST_F(ClusterTest, AJobValidatesCheckpointsKeepsTheNewestAndExports) {
  Join();
  Join();
  validation_loss = [](int64_t step) { return 100.0 - step; };
  const std::string id =
      Submit("data {valid: 'v'} validate {every_steps: 4} checkpoint {every_steps: 3 keep: 2}");
  RunAll();
  EXPECT_EQ(job(id).state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_THAT(workers.at(2).applied, ElementsAre(1, 2, 3, 4, 5, 6, 7, 8, 9, 10));
  EXPECT_THAT(Steps(&v1::Event::validation), ElementsAre(4, 8, 10));
  EXPECT_THAT(Steps(&v1::Event::checkpoint), ElementsAre(3, 6, 9, 10));
  EXPECT_THAT(job(id).checkpoints(), ElementsAre(9, 10));
  EXPECT_EQ(disk.size(), 3);
  EXPECT_EQ(job(id).spec().batch().micro_size(), 8);
}

TEST_F(ClusterTest, JobsShareWorkersAndOneThatWaitsSaysWhy) {
  for (int i = 0; i < 3; ++i) Join();
  const std::string first = Submit("workers {min: 2 max: 2}");
  const std::string large = Submit("workers {min: 2}");
  const std::string small = Submit();
  EXPECT_THAT(job(first).workers(), ElementsAre("w1", "w2"));
  EXPECT_THAT(job(small).workers(), ElementsAre("w3"));
  EXPECT_THAT(job(large).reason(), HasSubstr("waiting for 2 workers (workers.min is 2)"));
  RunAll();
  for (const std::string& id : {first, large, small})
    EXPECT_EQ(job(id).state(), v1::JOB_STATE_SUCCEEDED);
}

TEST_F(ClusterTest, JobsTakeTheNodesThatFitThemAndRanksOnANodeAreAdjacent) {
  for (const char* node : {"a", "b", "c", "a", "b", "c", "a", "b", "a"}) Join("cpu", node);
  const std::string small = Submit("workers {min: 2 max: 2}");
  EXPECT_THAT(job(small).workers(), ElementsAre("w3", "w6"));
  const std::string large = Submit("steps: 100");
  EXPECT_THAT(job(large).workers(), ElementsAre("w1", "w4", "w7", "w9", "w2", "w5", "w8"));
  Join("cpu", "a");
  RunUntil([&] { return workers.at(10).plan.has_value(); });
  EXPECT_EQ(plan(10).form().rank(), 4);
}

TEST_F(ClusterTest, AJobGivesUpItsSmallestNodeFirst) {
  for (const char* node : {"a", "b", "b", "a", "b"}) Join("cpu", node);
  Submit("steps: 100");
  RunToStep(2);
  const std::string second = Submit("workers {min: 2}");
  RunUntil([&] { return job(second).state() == v1::JOB_STATE_RUNNING; });
  EXPECT_THAT(job(second).workers(), ElementsAre("w1", "w4"));
}

TEST_F(ClusterTest, OnlyAJobThatHasEndedIsDeletedAndItsIdIsNeverUsedAgain) {
  Must(TrySubmit("", "key", "mine"));
  EXPECT_THAT(Order(&Cluster::Delete, "job: 'job-1'"),
              FailsWith(StatusCode::kFailedPrecondition, "is queued"));
  Must(Cancel("job-1"));
  Must(Order(&Cluster::Delete, "job: 'job-1'"));
  Restart();
  EXPECT_THAT(cluster().jobs().Get("job-1"), FailsWith(StatusCode::kNotFound, "job-1"));
  EXPECT_EQ(Must(TrySubmit("", "key", "mine")).job().id(), "job-2");
}

TEST_F(ClusterTest, AJobNeverMixesKindsOfDevice) {
  Join("cpu");
  Join("cuda");
  const std::string id = Submit("workers {min: 2}");
  EXPECT_EQ(job(id).state(), v1::JOB_STATE_QUEUED);
  Join("cuda");
  EXPECT_THAT(job(id).workers(), ElementsAre("w2", "w3"));
}

TEST_F(ClusterTest, AnIdempotencyKeyReturnsTheSameJobAlsoAfterARestart) {
  const std::string id = Must(TrySubmit("", "key")).job().id();
  Restart();
  EXPECT_EQ(Must(TrySubmit("", "key")).job().id(), id);
  EXPECT_THAT(TrySubmit("steps: 5", "key"),
              FailsWith(StatusCode::kAlreadyExists, "a different job"));
}

TEST_F(ClusterTest, AFolderStaysInsideTheVolumeAndHasOneOwner) {
  for (const char* folder : {"/etc", "..", "a/../../b"})
    EXPECT_THAT(TrySubmit("", "", folder), IsRefusedWith("inside the shared volume"));
  Must(TrySubmit("", "", "a/b"));
  EXPECT_THAT(TrySubmit("", "", "./a//b/"),
              FailsWith(StatusCode::kAlreadyExists, "belongs to job-1"));
}

TEST_F(ClusterTest, TheQueueIsBounded) {
  for (size_t i = 0; i < kMaxLiveJobs; ++i) Submit();
  EXPECT_THAT(TrySubmit(""), FailsWith(StatusCode::kResourceExhausted, "limit"));
  Must(Cancel("job-1"));
  EXPECT_TRUE(TrySubmit("").ok());
}

TEST_F(ClusterTest, PagesHoldEachJobOnceEvenIfJobsArriveBetweenThem) {
  for (int i = 0; i < 5; ++i) Submit();
  v1::ListJobsRequest request;
  request.set_page_size(2);
  std::vector<std::string> ids;
  do {
    const v1::ListJobsResponse page = Must(cluster().jobs().List(request));
    for (const v1::Job& listed : page.jobs()) ids.push_back(listed.id());
    request.set_page_token(page.next_page_token());
    Submit();
  } while (!request.page_token().empty());
  EXPECT_THAT(ids, ElementsAre("job-5", "job-4", "job-3", "job-2", "job-1"));
  request.set_page_token("x");
  EXPECT_THAT(cluster().jobs().List(request), IsRefusedWith("page_token"));
}

TEST_F(ClusterTest, RepeatedAndStaleReportsDoNotOpenTheBarrier) {
  Join();
  Join();
  const std::string id = Submit();
  RunToStep(1);
  const worker::v1::Report first = Finish(1);
  Report(1, first);
  Report(1, first);
  EXPECT_EQ(job(id).progress().step(), 0);
  Report(2, Finish(2));
  Report(1, first);
  Report(2, Finish(2));
  EXPECT_EQ(job(id).progress().step(), 1);
}

TEST_F(ClusterTest, ASurvivorRepeatsTheAttemptAndAReplacementCopiesItsState) {
  Join();
  Join();
  const std::string id = Submit();
  RunToStep(4);
  const std::string cut_short = plan(1).train().SerializeAsString();
  Lose(2);
  EXPECT_TRUE(plan(1).form().keep_replica());
  Report(1, Finish(1));
  EXPECT_EQ(plan(1).train().SerializeAsString(), cut_short);
  const WorkerId replacement = Join();
  Report(1, Finish(1));
  EXPECT_FALSE(plan(replacement).form().keep_replica());
  EXPECT_TRUE(plan(replacement).form().has_peer_rank());
  RunAll();
  EXPECT_THAT(workers.at(1).applied, ElementsAre(1, 2, 3, 4, 5, 6, 7, 8, 9, 10));
  EXPECT_EQ(job(id).state(), v1::JOB_STATE_SUCCEEDED);
}

TEST_F(ClusterTest, WhenEveryWorkerIsLostTheJobRollsBackAndReusesNoAttemptNumber) {
  Join();
  Submit("checkpoint {every_steps: 3}");
  RunToStep(6);
  Lose(1);
  const WorkerId next = Join();
  Pass(kRedialGrace);
  EXPECT_THAT(plan(next).form().checkpoint(), ::testing::EndsWith("checkpoints/step-3"));
  Report(next, Finish(next));
  EXPECT_THAT(Steps(&v1::Event::rollback), ElementsAre(3));
  EXPECT_EQ(plan(next).train().step(), 4);
  EXPECT_EQ(plan(next).train().attempt(), 6);
  EXPECT_EQ(plan(next).train().first_sample(), 3 * 16);
}

TEST_F(ClusterTest, CancellingCheckpointsFirstAndAValidationThatWasOwedStaysOwed) {
  Join();
  const std::string changes = "data {valid: 'v'} validate {every_steps: 4}";
  const std::string id = Submit(changes);
  RunToStep(4);
  Must(Cancel(id));
  EXPECT_TRUE(job(id).cancelling());
  RunAll();
  EXPECT_EQ(job(id).state(), v1::JOB_STATE_CANCELLED);
  EXPECT_THAT(job(id).checkpoints(), ElementsAre(4));
  EXPECT_THAT(Steps(&v1::Event::validation), ElementsAre());
  EXPECT_THAT(Resume(id, changes + "seed: 2"), IsRefusedWith("seed: 1 -> 2"));
  Must(Resume(id, changes));
  RunAll();
  EXPECT_THAT(Steps(&v1::Event::validation), ElementsAre(4, 8, 10));
  EXPECT_THAT(Cancel(id), FailsWith(StatusCode::kFailedPrecondition, "already succeeded"));
}

TEST_F(ClusterTest, ADamagedCheckpointGivesWayToTheOneBeforeButNeverToAFreshStart) {
  Join();
  const std::string id = Submit("checkpoint {every_steps: 4 keep: 2}");
  RunAll();
  Must(Resume(id, "steps: 20"));
  Fail(1, StatusCode::kDataLoss);
  EXPECT_THAT(plan(1).form().checkpoint(), ::testing::EndsWith("step-8"));
  Fail(1, StatusCode::kDataLoss);
  EXPECT_THAT(job(id).reason(), HasSubstr("no checkpoint can be loaded"));
  EXPECT_EQ(disk.size(), 3);
}

TEST_F(ClusterTest, AFailedCheckpointIsAWarningAndTheJobGoesOn) {
  Join();
  Join();
  const std::string id = Submit("checkpoint {every_steps: 5}");
  RunUntil([&] { return workers.at(1).plan.value_or(worker::v1::Plan()).has_snapshot(); });
  Fail(1, StatusCode::kResourceExhausted);
  RunAll();
  EXPECT_EQ(job(id).state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_THAT(job(id).checkpoints(), ElementsAre(10));
  EXPECT_EQ(std::ranges::count_if(events, &v1::Event::has_warning), 1);
}

TEST_F(ClusterTest, ABadJobFailsAsInvalidAndFreesItsWorkers) {
  Join();
  const std::string bad = Submit();
  const std::string good = Submit();
  Fail(1, StatusCode::kInvalidArgument);
  EXPECT_TRUE(job(bad).invalid());
  RunAll();
  EXPECT_EQ(job(good).state(), v1::JOB_STATE_SUCCEEDED);
  fingerprint = "other text";
  Must(Resume(good, "steps: 20"));
  RunAll();
  EXPECT_THAT(job(good).reason(), HasSubstr("data.train is not the text that the job began with"));
}

TEST_F(ClusterTest, AJobThatKeepsKillingItsWorkersFails) {
  const std::string id = Submit();
  for (int i = 0; i < 20; ++i) Lose(Join());
  EXPECT_THAT(job(id).reason(), HasSubstr("keep dying"));
}

TEST_F(ClusterTest, AWorkerOfAnotherProtocolIsRefused) {
  EXPECT_THAT(Do([](Cluster& core, Context& context) {
                return core.OnWorkerJoined(context, 1, worker::v1::Hello(), "");
              }),
              FailsWith(StatusCode::kFailedPrecondition, "run the same release"));
}

}  // namespace
}  // namespace halfstep::coordinator
