#include <cmath>

#include "common/spec/changes.h"
#include "common/spec/json.h"
#include "common/spec/spec.h"
#include "common/storage/folder.h"
#include "tests/support/files.h"
#include "tests/support/specs.h"
#include "tests/support/status.h"

namespace halfstep::testing {
namespace {

TEST(Spec, ResolvingTwiceChangesNothing) {
  for (const char* changes :
       {"", "optimizer {kind: 'SGD'}", "loss_scale {policy: 'static'}", "loss_scale {max: 8}",
        "loss_scale {min: 1e6}", "workers {min: 100}",
        "loss_scale {policy: 'fairseq' growth_factor: 3}", "precision {recipe: 'FP16_lean'}",
        "loss_scale {policy: 'apex' initial: 1e9}", "drills {fault: 'Forward_NaN' attempts: 3}"}) {
    const v1::JobSpec resolved = ResolvedSpecWith(changes);
    EXPECT_THAT(DescribeChanges(resolved, Must(ResolveSpec(resolved))), ::testing::IsEmpty());
  }
}

TEST(Spec, NamesTheKeyAndTheCause) {
  for (const auto& [changes, fault] : std::vector<std::pair<std::string, std::string>>{
           {"steps: 0", "steps is 0, but must be at least 1"},
           {"batch {size: -4}", "batch.size is -4"},
           {"batch {size: 4 micro_size: 5}", "batch.micro_size is 5, but batch.size is only 4"},
           {"optimizer {lr: nan}", "optimizer.lr is nan"},
           {"optimizer {beta2: 1}", "optimizer.beta2 is 1, but must be at least 0 and below 1"},
           {"optimizer {kind: 'adamww'}", "did you mean adamw?"},
           {"optimizer {kind: 'sgd' beta1: 0.9}",
            "optimizer.beta1 has no effect when optimizer.kind is sgd"},
           {"optimizer {momentum: 0.9}", "optimizer.momentum has no effect"},
           {"schedule {kind: 'cosine' min_lr: 1}", "above optimizer.lr"},
           {"loss_scale {initial: 0}", "loss_scale.initial is 0"},
           {"loss_scale {initial: 16 max: 8}", "loss_scale.initial is 16"},
           {"loss_scale {policy: 'static' window: 5}", "loss_scale.window has no effect"},
           {"loss_scale {policy: 'static' on_overflow: 'retry'}", "would overflow again"},
           {"loss_scale {policy: 'deepsped'}", "did you mean deepspeed?"},
           {"loss_scale {policy: 'apex' hysteresis: 2}",
            "hysteresis has no effect when loss_scale.policy is apex"},
           {"loss_scale {policy: 'adaptive' growth_factor: 2}", "growth_factor has no effect"},
           {"loss_scale {policy: 'fairseq' tolerance: 0.1 on_overflow: 'retry'}",
            "would repeat a batch"},
           {"precision {recipe: 'fp16_lean' fp32_warmup_steps: 1}", "needs FP32 masters"},
           {"precision {recipe: 'fp16_lean' reduce: 'fp32'}", "set it to fp16"},
           {"precision {recipe: 'fp16_lean' reduce: 'exact'}", "set it to fp16"},
           {"precision {recipe: 'fp32' fp32_warmup_steps: 1}", "fp32_warmup_steps has no effect"},
           {"epochs: 2", "steps and epochs"},
           {"optimizer {groups {lr_multiplier: 2}}", "optimizer.groups[0].match is required"},
           {"drills {attempts: 1}", "drills[0].fault is required"},
           {"drills {fault: 'forward_nan' attempts: 0}", "counted from 1"},
           {"drills {fault: 'forward_nan' attempts: 1 rank: 64}", "drills[0].rank is 64"},
           {"workers {min: 3 max: 2}", "workers.max is 2, but must be at least 3"},
           {"name: 'a\\nb'", "name holds a control character"}}) {
    EXPECT_THAT(ResolveSpec(SpecWith(changes)), IsRefusedWith(fault));
  }
}

TEST(Spec, RefusesAFieldFromALaterRelease) {
  v1::JobSpec spec = SpecWith();
  v1::DataSpec::GetReflection()->MutableUnknownFields(spec.mutable_data())->AddVarint(999, 1);
  EXPECT_THAT(ResolveSpec(spec), IsRefusedWith("later release"));
}

TEST(Spec, TheMicroBatchGivesEveryWorkerWorkAndBoundsAPass) {
  for (const auto& [size, length, workers, expected] :
       {std::tuple(12, 64, 2, 6), {10, 256, 1, 5}, {2, 8192, 3, 1}}) {
    v1::JobSpec spec = ResolvedSpecWith(fmt::format("batch {{size: {}}}", size));
    FinishSpec(workers, 2048 / length, spec);
    EXPECT_EQ(spec.batch().micro_size(), expected);
  }
}

TEST(Spec, EachPolicyHasItsOriginalsDefaults) {
  for (const auto& [policy, expected] : std::vector<std::pair<std::string, std::string>>{
           {"", "adaptive 65536 100 retry mean"},
           {"window: 7", "torch 65536 7 skip mean"},
           {"policy: 'Apex'", "apex 65536 2000 skip mean"},
           {"policy: 'fairseq'", "fairseq 128 4096 skip sum"},
           {"policy: 'megatron'", "megatron 4294967296 1000 skip mean"},
           {"policy: 'deepspeed'", "deepspeed 65536 1000 skip mean"}}) {
    v1::JobSpec spec = ResolvedSpecWith("batch {micro_size: 4} loss_scale {" + policy + "}");
    FinishSpec(1, 256, spec);
    const v1::LossScaleSpec& scale = spec.loss_scale();
    EXPECT_EQ(fmt::format("{} {} {} {} {}", scale.policy(), scale.initial(), scale.window(),
                          scale.on_overflow(), scale.multiplies()),
              expected);
  }
}

TEST(Changes, AResumedJobKeepsTheChoicesOfItsFirstStart) {
  const v1::JobSpec before = ResolvedSpecWith("data {sequence_length: 8} batch {micro_size: 4}");
  const v1::JobSpec after = Must(CarryOn(before, ResolvedSpecWith("steps: 20"), 10));
  EXPECT_THAT(DescribeChanges(before, after), ::testing::ElementsAre("steps: 10 -> 20"));
  EXPECT_FALSE(
      Must(CarryOn(before, ResolvedSpecWith("batch {size: 2}"), 10)).batch().has_micro_size());
}

TEST(Changes, WhatACheckpointCannotCarryIsRefused) {
  const v1::JobSpec before = ResolvedSpecWith("data {sequence_length: 8}");
  for (const auto& [changes, fault] : std::vector<std::pair<std::string, std::string>>{
           {"seed: 2", "seed: 1 -> 2"},
           {"steps: 4", "steps: 10 -> 4"},
           {"data {sequence_length: 9}", "data.sequence_length: 8 -> 9"},
           {"optimizer {kind: 'adam'}", "optimizer.kind"},
           {"model {config {fields {key: 'n_layer' value {number_value: 3}}}}",
            "model.config.n_layer: unset -> 3"}}) {
    EXPECT_THAT(CarryOn(before, ResolvedSpecWith(changes), 5), IsRefusedWith(fault));
  }
}

TEST(Changes, EpochsCannotBeCountedInAnotherBatchSize) {
  v1::JobSpec after = ResolvedSpecWith("batch {size: 8}");
  after.clear_steps();
  after.set_epochs(2);
  EXPECT_THAT(CarryOn(ResolvedSpecWith(), after, 5), IsRefusedWith("batch.size: 16 -> 8"));
}

TEST(HistoryLine, HasPlainNumbersWordsAndNulls) {
  v1::Event event;
  event.mutable_time()->set_seconds(1798185600);
  event.mutable_time()->set_nanos(123'456'789);
  v1::AttemptEvent& attempt = *event.mutable_attempt();
  attempt.set_step(7);
  attempt.set_verdict(v1::VERDICT_RETRY);
  attempt.set_cause(v1::CAUSE_GRADIENT_OVERFLOW);
  attempt.set_loss_scale(65536);
  attempt.set_grad_norm(INFINITY);
  EXPECT_THAT(
      HistoryLine(event),
      ::testing::StartsWith(
          R"({"event": "attempt", "time": 1798185600.123456, "step": 7, "attempt": 0, "verdict": "retry", )"
          R"("cause": "gradient_overflow", "loss": 0, "accuracy": 0, "loss_scale": 65536, "grad_norm": null,)"));
}

TEST(Manifest, KeepsEveryBitAndRefusesWhatItCannotTrust) {
  const TemporaryFolder folder;
  store::v1::Manifest manifest;
  manifest.set_format_version(kCheckpointFormatVersion);
  *manifest.mutable_spec() = ResolvedSpecWith();
  manifest.add_shards()->set_file("shard");
  store::v1::TrainingState& state = *manifest.mutable_state();
  state.set_step(1);
  state.set_attempt(1);
  state.set_cursor((int64_t{1} << 53) + 1);
  state.mutable_scaler()->set_scale(1.0 / 3);
  const auto round_trip = [&] {
    Must(WriteManifest(folder.path(), manifest));
    return ReadManifest(folder.path());
  };
  EXPECT_EQ(Must(round_trip()).state().SerializeAsString(), state.SerializeAsString());
  manifest.mutable_shards(0)->set_file("../elsewhere");
  EXPECT_THAT(round_trip(), FailsWith(StatusCode::kDataLoss, "outside the folder"));
  manifest.set_format_version(kCheckpointFormatVersion + 1);
  EXPECT_THAT(round_trip(), FailsWith(StatusCode::kFailedPrecondition, "use a later Halfstep"));
  folder.Write("manifest.json", "{\"format_ver");
  EXPECT_THAT(ReadManifest(folder.path()), FailsWith(StatusCode::kDataLoss, "damaged"));
}

TEST(JobFolder, OnlyExactNamesAreCheckpoints) {
  EXPECT_EQ(JobFolder::StepOf("step-500"), 500);
  for (const char* name : {"step-", "step-05", "step-5.bak", "damaged-step-5", "step--5", ""})
    EXPECT_FALSE(JobFolder::StepOf(name));
}

}  // namespace
}  // namespace halfstep::testing
