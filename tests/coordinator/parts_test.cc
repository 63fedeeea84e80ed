// Each of a job's state machines, alone.

#include <cmath>

#include "coordinator/job/job_parts.h"
#include "tests/support/specs.h"
#include "tests/support/status.h"

namespace halfstep::coordinator {
namespace {

template <typename Message>
Message Parsed(const std::string& text) {
  Message message;
  testing::MergeText(text, message);
  return message;
}

store::v1::JobRecord RecordWith(const std::string& spec) {
  store::v1::JobRecord record;
  *record.mutable_job()->mutable_spec() = testing::ResolvedSpecWith(spec);
  return record;
}

TEST(Lifecycle, ACancelOutranksAPauseAndBothOutlastARestart) {
  Lifecycle lifecycle(Parsed<store::v1::JobRecord>("job {state: JOB_STATE_RUNNING}"));
  EXPECT_FALSE(lifecycle.OwedStop());
  lifecycle.Request(Lifecycle::Command::kPause);
  lifecycle.Request(Lifecycle::Command::kCancel);
  store::v1::JobRecord stored;
  lifecycle.WriteTo(stored);
  Lifecycle restored(stored);
  EXPECT_EQ(restored.state(), Lifecycle::State::kStopping);
  EXPECT_TRUE(absl::IsFailedPrecondition(restored.CheckOpenToCommands("job-1")));
  EXPECT_TRUE(restored.Enter(restored.OwedStop().value()));
  EXPECT_EQ(restored.public_state(), v1::JOB_STATE_CANCELLED);
  EXPECT_FALSE(restored.CheckInvariants().ok());
  restored.FinishStopping();
  EXPECT_TRUE(restored.CheckInvariants().ok());
}

TEST(Lifecycle, AFailedJobIsFailedAgainAfterAnExport) {
  Lifecycle lifecycle(
      Parsed<store::v1::JobRecord>("job {state: JOB_STATE_FAILED reason: 'why' invalid: true}"));
  lifecycle.Request(Lifecycle::Command::kExport);
  EXPECT_EQ(lifecycle.OwedStop().value().reason(), "why");
  EXPECT_TRUE(lifecycle.ending().value().invalid);
}

TEST(Settings, AChangeIsOnTrialUntilWorkersLoadIt) {
  Settings settings(RecordWith("optimizer {lr: 1}"));
  EXPECT_FALSE(settings.Propose(Parsed<v1::Amendment>("set {seed: 5}"), 3, 3).ok());
  EXPECT_EQ(settings.state(), Settings::State::kConfirmed);
  testing::Must(settings.Propose(Parsed<v1::Amendment>("set {optimizer {lr: 2}}"), 3, 3));
  EXPECT_EQ(settings.state(), Settings::State::kPending);
  EXPECT_EQ(settings.spec().optimizer().lr(), 1);
  EXPECT_THAT(testing::Must(settings.ApplyPending(3)),
              ::testing::ElementsAre("optimizer.lr: 1 -> 2"));
  EXPECT_EQ(settings.state(), Settings::State::kTrial);
  EXPECT_TRUE(settings.FallBack().goes_on);
  EXPECT_EQ(settings.spec().optimizer().lr(), 1);
}

TEST(Settings, AnEngineFillsInOnlyWhatTheJobLeavesOpen) {
  Settings settings(RecordWith("seed: 3 batch {size: 12}"));
  const std::vector reports(
      2, Parsed<worker::v1::Report>(
             "formed {defaults {seed: 9 data {sequence_length: 7}} samples_per_pass: 4}"));
  testing::Must(settings.FitToWorkers(reports));
  EXPECT_EQ(settings.spec().seed(), 3);
  EXPECT_EQ(settings.spec().data().sequence_length(), 7);
  EXPECT_EQ(settings.spec().batch().micro_size(), 3);
  EXPECT_FALSE(Settings(RecordWith(""))
                   .FitToWorkers(std::vector{Parsed<worker::v1::Report>(
                       "formed {defaults {data {sequence_length: -1}}}")})
                   .ok());
}

TEST(Membership, AHolderKeepsItsStageAndANewcomerCopiesFromIt) {
  const v1::JobSpec spec = testing::ResolvedSpecWith("workers {pipeline_stages: 2}");
  const WeightVersion current{1, 1};
  Membership membership({});
  for (WorkerId id = 1; id <= 4; ++id) membership.Add({.id = id}, spec, {});
  EXPECT_TRUE(membership.DealRanks(spec, {}).empty());
  EXPECT_EQ(membership.state(), Membership::State::kForming);
  membership.SetCurrent(current);
  membership.Add({.id = 5}, spec, current);
  EXPECT_EQ(membership.state(), Membership::State::kFormed);
  EXPECT_TRUE(membership.Remove(1));
  EXPECT_EQ(membership.state(), Membership::State::kStale);
  EXPECT_EQ(membership.DealRanks(spec, current), (std::map<int, int>{{0, 0}}));
  EXPECT_EQ(membership.RankedIds(), (std::vector<WorkerId>{2, 5, 3, 4}));
  membership.MarkLeaving(2);
  EXPECT_TRUE(membership.HoldsState(current));
  EXPECT_FALSE(membership.HoldsState(current, /*with_leavers=*/false));
}

TEST(RejoinWait, EndsWhenAllAreBackOrItsTimeIsUp) {
  RejoinWait wait;
  for (const char* name : {"a", "b"}) wait.Await(name, absl::Seconds(15));
  EXPECT_FALSE(wait.OnConnected("c"));
  EXPECT_TRUE(wait.OnConnected("a"));
  wait.OnTick(kRedialGrace);
  EXPECT_TRUE(wait.awaiting());
  wait.Shorten();
  wait.OnTick(kRedialGrace);
  EXPECT_FALSE(wait.awaiting());
}

TEST(Barrier, CountsEachRankOnceAndEndsAtTheFirstError) {
  Barrier barrier("j");
  const auto plan = Parsed<worker::v1::Plan>("id {job_id: 'j' generation: 1 sequence: 2} train {}");
  const auto report = [&](int rank, int sequence, const char* result) {
    return barrier.OnReport(
        {}, rank, "w",
        Parsed<worker::v1::Report>(
            fmt::format("task {{job_id: 'j' generation: 1 sequence: {}}} {}", sequence, result)));
  };
  barrier.Open({}, plan, 2);
  EXPECT_FALSE(report(0, 2, "trained {}"));
  EXPECT_FALSE(report(0, 2, "trained {}"));
  EXPECT_FALSE(report(1, 1, "trained {}"));
  EXPECT_TRUE(report(1, 2, "trained {}").value().error.ok());
  barrier.Decide({}, {});
  EXPECT_FALSE(barrier.CheckInvariants().ok());
  EXPECT_TRUE(barrier.TakeDecision().has_decision());
  barrier.Open({}, plan, 2);
  EXPECT_TRUE(report(1, 2, "formed {}").value().cut_short);
  EXPECT_EQ(barrier.state(), Barrier::State::kIdle);
}

TEST(Watchdog, WorkResetsItAndEachStallDoublesItsPatience) {
  Watchdog watchdog;
  EXPECT_FALSE(watchdog.OnTick(absl::Seconds(9), 10));
  watchdog.OnHeartbeat(1, Parsed<worker::v1::Heartbeat>("activity: 1"));
  EXPECT_FALSE(watchdog.OnTick(absl::Seconds(9), 10));
  watchdog.OnHeartbeat(1, Parsed<worker::v1::Heartbeat>("activity: 1"));
  EXPECT_EQ(watchdog.OnTick(absl::Seconds(2), 10), absl::Seconds(11));
  EXPECT_TRUE(watchdog.CountStall());
  EXPECT_FALSE(watchdog.OnTick(absl::Seconds(9), 10));
  EXPECT_TRUE(watchdog.OnTick(absl::Seconds(1), 10));
}

TEST(Progress, KnowsItsOwnRecordsFromAnotherJobsAndFromTheFuture) {
  const v1::JobSpec spec = testing::ResolvedSpecWith();
  Progress progress({}, Parsed<google::protobuf::Timestamp>("seconds: 5"));
  progress.Restart(spec,
                   Parsed<store::v1::TrainingState>(
                       "step: 4 attempt: 4 cursor: 4 scaler {scale: 1} wire_scaler {scale: 1}"));
  const auto task = Parsed<worker::v1::TaskId>("generation: 2 sequence: 1");
  progress.ExpectLoad(task);
  progress.Mark(task);
  const worker::v1::ProgressRecord given = progress.record();
  EXPECT_EQ(progress.step(), 4);
  EXPECT_TRUE(progress.IsGenuine(given, 2));
  EXPECT_FALSE(progress.IsGenuine(given, 1));
  EXPECT_FALSE(Progress({}, {}).IsGenuine(given, 2));
  progress.ForgetWeights();
  EXPECT_EQ(progress.weights(), WeightVersion());
}

TEST(Checkpointer, CommitsOnlyWhatEveryWriterHasWritten) {
  for (const char* last : {"saved {shards {file: 'a'}}", "error {code: 8 message: 'full'}"}) {
    Checkpointer checkpointer;
    PendingCheckpoint pending{.manifest = Parsed<store::v1::Manifest>(
                                  "state {step: 1 attempt: 1 cursor: 1 scaler {scale: 1}}"),
                              .writers = {{1, "w1"}, {2, "w2"}}};
    *pending.manifest.mutable_spec() = testing::ResolvedSpecWith();
    checkpointer.Begin(pending);
    checkpointer.OnReport(1, Parsed<worker::v1::Report>("saved {shards {file: 'b'}}"));
    checkpointer.OnReport(2, Parsed<worker::v1::Report>("saved {pending: true}"));
    checkpointer.OnSnapshotTaken();
    EXPECT_TRUE(checkpointer.AwaitsWriter(2));
    const auto written = Parsed<worker::v1::Report>(last);
    checkpointer.OnReport(2, written);
    const StatusOr<store::v1::Manifest> manifest = checkpointer.BeginCommit();
    EXPECT_EQ(manifest.ok() ? manifest->shards(0).file() : Message(manifest.status()),
              written.has_saved() ? "a" : "worker w2: full");
    EXPECT_EQ(checkpointer.state() == Checkpointer::State::kCommitting, written.has_saved());
  }
}

TEST(CheckpointIndex, KeepsTheBestAndTheLastBeforeAFaultEpisode) {
  CheckpointIndex index({});
  for (int step = 1; step <= 5; ++step)
    index.Add(Parsed<store::v1::TrainingState>(
        fmt::format("step: {0} validated_step: {0} validation_loss: {0}", step)));
  EXPECT_EQ(index.Expire(1, {}, 4), (std::vector<int64_t>{2, 4}));
  EXPECT_EQ(index.saved_step(), 0);
  index.Publish();
  EXPECT_EQ(index.published(), (std::vector<int64_t>{1, 3, 5}));
}

TEST(Restorer, ARollbackOnCommandSetsNothingAsideUntilWorkersHaveLoadedIt) {
  Restorer restorer({});
  restorer.OnResumed(3, /*failed=*/false);
  EXPECT_TRUE(restorer.BeginListing(2).tentative);
  EXPECT_EQ(restorer.state(), Restorer::State::kListing);
  restorer.OnListed(RestorePoint(), 0, 0);
  EXPECT_EQ(restorer.state(), Restorer::State::kReady);
  Restorer refused = restorer;
  refused.OnStopped();
  EXPECT_FALSE(refused.BeginListing(2).last_step);
  restorer.OnFormed();
  const OpenFolder open = restorer.BeginListing(2);
  EXPECT_EQ(open.last_step, 3);
  EXPECT_FALSE(open.tentative || open.max_undone);
}

TEST(Exporter, AsksMoreOfWeightsThatWouldReplaceAModel) {
  Exporter exporter({});
  exporter.SetGuessingLoss(5);
  EXPECT_TRUE(exporter.Check(1, NAN, true).value().broken);
  EXPECT_FALSE(exporter.Check(1, 2, false));
  exporter.Begin("staging", false);
  exporter.BeginCommit({}, "model");
  exporter.CutShort();
  EXPECT_EQ(exporter.state(), Exporter::State::kCommitting);
  exporter.Finish(/*committed=*/true);
  EXPECT_FALSE(exporter.Check(2, 2, false).value().broken);
  EXPECT_TRUE(exporter.Check(2, 6, true).value().broken);
  EXPECT_FALSE(exporter.Passed(2));
  EXPECT_FALSE(exporter.Check(2, 4, true));
}

TEST(ConsistencyChecker, NamesTheMinorityAndCountsOnlyEqualStepsAsCompared) {
  ConsistencyChecker checker({});
  const std::vector<Member> members = {{.name = "a"}, {.name = "b"}, {.name = "c"}};
  std::vector reports(3, Parsed<worker::v1::Report>("update_checksum: 1"));
  EXPECT_FALSE(checker.CheckUpdates(reports, members, 4).divergence);
  reports[1].set_update_checksum(2);
  const v1::DivergenceEvent found = checker.CheckUpdates(reports, members, 5).divergence.value();
  ASSERT_EQ(found.replicas_size(), 1);
  EXPECT_EQ(found.replicas(0).worker(), "b");
  EXPECT_EQ(checker.compared_step(), 4);
}

}  // namespace
}  // namespace halfstep::coordinator
