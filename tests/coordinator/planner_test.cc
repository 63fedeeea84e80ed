#include "coordinator/job/planner.h"

#include <gtest/gtest.h>

#include <vector>

namespace halfstep::coordinator {
namespace {

using enum Action;

struct PlannerCase {
  const char* when;
  JobFacts facts;
  Action expected;
};

void ExpectActions(const std::vector<PlannerCase>& cases) {
  for (const auto& [when, facts, expected] : cases)
    EXPECT_EQ(PlanNext(facts).action, expected) << when;
}

TEST(Planner, TrainsUnlessSomethingIsDue) {
  ExpectActions({
      {"nothing is due", {}, kTrain},
      {"the job has stopped", {.stopped = true}, kWait},
      {"a task is open", {.task_running = true, .validation_owed = true}, kWait},
      {"the disk is at work", {.disk_busy = true}, kWait},
      {"a validation comes before all",
       {.step = 1, .validation_owed = true, .sample_owed = true, .checkpoint_due = true},
       kValidate},
      {"then samples", {.step = 1, .sample_owed = true, .checkpoint_due = true}, kSample},
      {"then the checkpoint", {.step = 1, .checkpoint_due = true}, kSnapshot},
      {"that checkpoint has failed", {.step = 1, .failed_step = 1, .checkpoint_due = true}, kTrain},
      {"the last is being written",
       {.step = 2, .checkpoint_under_way = true, .checkpoint_due = true},
       kWait},
      {"training overlaps the writing", {.step = 1, .checkpoint_under_way = true}, kTrain},
      {"but not for the best step",
       {.step = 1, .checkpoint_under_way = true, .step_must_be_kept = true},
       kWait},
      {"replicas are due a comparison",
       {.has_copies = true, .comparison_due = true},
       kCompareReplicas},
      {"one replica has no other", {.comparison_due = true}, kTrain},
      {"a rollback is owed", {.rollback_owed = true}, kRollBack},
      {"it may go to the one being written",
       {.checkpoint_under_way = true, .rollback_owed = true},
       kWait},
  });
}

TEST(Planner, SavesBeforeItCarriesOutACommand) {
  ExpectActions({
      {"a pause with unsaved steps",
       {.pause_pending = true, .step = 1, .validation_owed = true},
       kSnapshot},
      {"a pause with none", {.pause_pending = true, .step = 1, .saved_step = 1}, kStop},
      {"a cancel on a full disk", {.cancel_pending = true, .step = 1, .backing_off = true}, kWait},
      {"an ending with unsaved steps", {.ending = true, .step = 1}, kSnapshot},
      {"one worker is enough to save", {.ending = true, .min_workers = 2, .step = 1}, kSnapshot},
      {"new settings with unsaved steps", {.settings_pending = true, .step = 1}, kSnapshot},
      {"new settings come before a pause",
       {.pause_pending = true, .settings_pending = true},
       kApplySettings},
      {"an export comes before a pause", {.pause_pending = true, .export_pending = true}, kExport},
      {"a checkpoint is asked for", {.checkpoint_pending = true, .step = 1}, kSnapshot},
      {"it is already there",
       {.checkpoint_pending = true, .step = 1, .saved_step = 1},
       kConfirmCheckpoint},
      {"a shutdown with unsaved steps", {.suspended = true, .step = 1}, kSnapshot},
      {"a shutdown with none", {.suspended = true}, kWait},
  });
}

TEST(Planner, ChangesWorkersWithoutLosingTheState) {
  ExpectActions({
      {"workers may come back", {.cancel_pending = true, .awaiting_rejoin = true}, kAwaitRejoin},
      {"there are too few", {.min_workers = 2}, kAwaitWorkers},
      {"the ranks have changed", {.generation_stale = true}, kFormGeneration},
      {"nobody has the weights",
       {.generation_stale = true, .holds_state = false, .needs_restore_point = true},
       kReadFolder},
      {"a newcomer leaves", {.leaver_without_weights = true}, kReleaseLeavers},
      {"a replica leaves", {.leaver_with_weights = true, .has_copies = true}, kCompareReplicas},
      {"it has been compared",
       {.leaver_with_weights = true, .has_copies = true, .has_digest = true},
       kReleaseLeavers},
      {"the only holder hands over first",
       {.generation_stale = true, .stayers_hold_state = false, .leaver_with_weights = true},
       kFormGeneration},
      {"the last worker saves first",
       {.stayers_hold_state = false, .all_leaving = true, .leaver_with_weights = true, .step = 1},
       kSnapshot},
      {"a shard's worker saves first",
       {.sharded = true, .stayers_hold_state = false, .leaver_with_weights = true, .step = 1},
       kSnapshot},
      {"shards are cut anew once saved",
       {.sharded = true, .could_recut_shards = true},
       kRedistribute},
      {"but not if saving fails",
       {.sharded = true, .could_recut_shards = true, .step = 1, .failed_step = 1},
       kTrain},
  });
}

TEST(Planner, ChecksTheWeightsAndSavesThemBeforeTheExport) {
  ExpectActions({
      {"first the check",
       {.step = 9, .checkpoint_due = true, .complete = true, .weights_need_check = true},
       kCheckWeights},
      {"then the checkpoint", {.step = 9, .checkpoint_due = true, .complete = true}, kSnapshot},
      {"then the mean's score",
       {.step = 9, .saved_step = 9, .complete = true, .average_needs_score = true},
       kValidateAverage},
      {"then the export", {.step = 9, .saved_step = 9, .complete = true}, kExport},
      {"the best is only in the model", {.complete = true, .model_is_only_best = true}, kKeepModel},
      {"an export on command needs no checkpoint", {.export_pending = true, .step = 1}, kExport},
      {"unless the model is split",
       {.export_pending = true, .sharded = true, .step = 1},
       kSnapshot},
  });
}

TEST(Planner, AnExitIsSafeOnceEveryStepIsInACheckpoint) {
  EXPECT_TRUE(IsSafeToExit({.step = 4, .saved_step = 4}));
  EXPECT_TRUE(IsSafeToExit({.task_running = true, .step = 4, .saved_step = 4}));
  EXPECT_TRUE(IsSafeToExit({.stopped = true, .step = 4}));
  EXPECT_FALSE(IsSafeToExit({.step = 5, .saved_step = 4}));
  EXPECT_FALSE(IsSafeToExit({.task_running = true, .attempt_running = true}));
  EXPECT_FALSE(IsSafeToExit({.awaiting_rejoin = true, .holds_state = false}));
  EXPECT_FALSE(IsSafeToExit({.checkpoint_under_way = true}));
}

}  // namespace
}  // namespace halfstep::coordinator
