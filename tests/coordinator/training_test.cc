#include <cmath>
#include <numbers>

#include "coordinator/training/fault_policy.h"
#include "coordinator/training/learning_rate.h"
#include "coordinator/training/loss_scaler.h"
#include "coordinator/training/scores.h"
#include "coordinator/training/starting_state.h"
#include "coordinator/training/step_judge.h"
#include "coordinator/training/step_planner.h"
#include "tests/support/specs.h"
#include "tests/support/status.h"

namespace halfstep::coordinator {
namespace {

using ::testing::ElementsAre;
using testing::ResolvedSpecWith;

worker::v1::Report Trained(double loss_sum, int64_t tokens, double norm) {
  worker::v1::Report report;
  report.mutable_trained()->mutable_scores()->set_loss_sum(loss_sum);
  report.mutable_trained()->mutable_scores()->set_weight(tokens);
  report.mutable_trained()->set_grad_norm(norm);
  if (!std::isfinite(norm)) report.mutable_trained()->set_bad_tensor("wte");
  return report;
}

// A job's training with no workers: a state, and the verdicts that move it.
struct Course {
  explicit Course(const std::string& changes)
      : spec(ResolvedSpecWith("steps: 100000 " + changes)), state(StartingState(spec, {}, {})) {}

  worker::v1::TrainTask NextAttempt() const { return PlanAttempt({spec, state, {spec.steps()}}); }

  Judgement JudgeReports(Reports reports) {
    Judgement judgement = JudgeAttempt({spec, state, {spec.steps()}}, setbacks, reports);
    state = judgement.state;
    return judgement;
  }

  v1::AttemptEvent Judge(bool overflow) {
    return JudgeReports(std::vector{Trained(1, 1, overflow ? INFINITY : 1)}).attempt;
  }

  // As a worker would report a largest gradient of `peak` before scaling. If `blind`, it sees only
  // what is left after rounding, as it does for cuBLAS.
  v1::AttemptEvent JudgePeak(double peak, bool blind = false) {
    const double scaled = peak * NextAttempt().loss_scale();
    const bool fits = FitsIn(DType::kF16, scaled);
    worker::v1::Report report = Trained(1, 1, fits ? 1 : NAN);
    report.mutable_trained()->set_stored_peak(!blind                     ? scaled
                                              : !fits                    ? INFINITY
                                              : scaled > kLargestFlushed ? scaled
                                                                         : 0);
    return JudgeReports(std::vector{report}).attempt;
  }

  // Through a checkpoint.
  void Resume() {
    store::v1::Manifest manifest;
    *manifest.mutable_spec() = spec;
    *manifest.mutable_state() = state;
    state = StartingState(spec, {}, {&manifest});
  }

  v1::JobSpec spec;
  store::v1::Setbacks setbacks;
  store::v1::TrainingState state;
};

// The scale that each attempt uses, when those marked 'x' overflow, and then 0 if the job fails. It
// is the same with a resume after every attempt.
std::vector<double> Scales(const std::string& loss_scale, std::string_view pattern) {
  Course straight("loss_scale {" + loss_scale + "}");
  Course resumed("loss_scale {" + loss_scale + "}");
  std::vector<double> scales;
  for (const char mark : pattern) {
    const v1::AttemptEvent attempt = straight.Judge(mark == 'x');
    scales.push_back(attempt.loss_scale());
    if (attempt.verdict() == v1::VERDICT_FAIL) scales.push_back(0);
    EXPECT_EQ(resumed.Judge(mark == 'x').loss_scale(), attempt.loss_scale());
    resumed.Resume();
  }
  return scales;
}

TEST(LossScale, TorchGrowsAfterACleanWindowAndBacksOffAtEveryOverflow) {
  EXPECT_THAT(Scales("initial: 8 window: 3", "....xx..x...."),
              ElementsAre(8, 8, 8, 16, 16, 8, 4, 4, 4, 2, 2, 2, 4));
  EXPECT_THAT(Scales("initial: 8 window: 1 growth_factor: 4 backoff_factor: 0.125", ".x.."),
              ElementsAre(8, 32, 4, 16));
}

TEST(LossScale, StaysWithinItsLimits) {
  EXPECT_THAT(Scales("initial: 4 window: 1 min: 2 max: 8", "..xxx."),
              ElementsAre(4, 8, 8, 4, 2, 2));
  EXPECT_THAT(Scales("initial: 1.7014118346046923e38 window: 1", ".."),
              ElementsAre(0x1p127, 0x1p127));
  EXPECT_THAT(Scales("policy: 'static' initial: 3", ".x."), ElementsAre(3, 3, 3));
}

// The first case in each of these three is the opening of a trace from the system's own class.

TEST(LossScale, FairseqHasAToleranceAThresholdAndAFloorThatFails) {
  EXPECT_THAT(
      Scales("policy: 'fairseq' initial: 512 window: 5 tolerance: 0.25", "....xxx...x..x......"),
      ElementsAre(512, 512, 512, 512, 512, 512, 256, 128, 128, 128, 128, 64, 64, 64, 32, 32, 32, 32,
                  32, 64));
  EXPECT_THAT(Scales("policy: 'fairseq' initial: 64 window: 9 threshold: 24", "xxx."),
              ElementsAre(64, 32, 24, 24));
  EXPECT_THAT(Scales("policy: 'fairseq' initial: 64 window: 9 min: 16", "xx"),
              ElementsAre(64, 32, 0));
}

TEST(LossScale, FairseqToleratesALongRunOfOverflowsAfterALongCalm) {
  const std::vector<double> scales = Scales("policy: 'fairseq' window: 1000 tolerance: 0.25",
                                            std::string(300, '.') + std::string(101, 'x'));
  EXPECT_THAT(std::vector(scales.begin() + 399, scales.end()), ElementsAre(128, 64));
}

TEST(LossScale, MegatronBacksOffFromTheSecondOverflowUntilItGrows) {
  EXPECT_THAT(
      Scales("policy: 'megatron' initial: 256 window: 7", ".x....x.......x."),
      ElementsAre(256, 256, 256, 256, 256, 256, 256, 128, 128, 128, 128, 128, 128, 128, 256, 256));
  EXPECT_THAT(Scales("policy: 'megatron' initial: 2", "xxxx"), ElementsAre(2, 2, 1, 1));
}

TEST(LossScale, DeepSpeedWaitsOneAttemptLongerAndFailsBelowItsFloor) {
  EXPECT_THAT(Scales("policy: 'deepspeed' initial: 128 window: 7 consecutive_hysteresis: true",
                     "..............xxx."),
              ElementsAre(128, 128, 128, 128, 128, 128, 128, 128, 256, 256, 256, 256, 256, 256, 256,
                          256, 128, 64));
  EXPECT_THAT(Scales("policy: 'deepspeed' initial: 8 consecutive_hysteresis: true", "x.x."),
              ElementsAre(8, 8, 8, 8));
  EXPECT_THAT(Scales("policy: 'deepspeed' initial: 2", "x.xx"), ElementsAre(2, 2, 2, 1, 0));
}

TEST(LossScale, ApexStopsAtTwoToThe24) {
  EXPECT_THAT(Scales("policy: 'apex' initial: 8388608 window: 1", "..x."),
              ElementsAre(0x1p23, 0x1p24, 0x1p24, 0x1p23));
}

TEST(LossScale, NoPolicyReachesZeroOrInfinityOrSkipsForEver) {
  for (const Policy& policy : kPolicies) {
    const bool counts = policy.signal == Policy::Signal::kOverflows;
    Course course(
        fmt::format("loss_scale {{policy: '{}' {}}}", policy.name, counts ? "window: 1" : ""));
    course.setbacks.set_rollbacks(kMaxRollbacks);
    v1::AttemptEvent attempt;
    for (int i = 0; i < 2000 && attempt.verdict() != v1::VERDICT_FAIL; ++i) {
      attempt = course.Judge(/*overflow=*/i >= 300);
      ASSERT_TRUE(std::isnormal(static_cast<float>(attempt.loss_scale()))) << policy.name;
    }
    EXPECT_EQ(attempt.verdict(), v1::VERDICT_FAIL) << policy.name;
    EXPECT_NE(attempt.advice(), "");
  }
}

TEST(Adaptive, SettlesWithinAFewAttemptsFromAnyStartAndDropsNoBatch) {
  for (const bool blind : {false, true}) {
    for (int exponent = -126; exponent <= 127; exponent += 11) {
      Course course(fmt::format("loss_scale {{initial: {}}}", std::exp2(exponent)));
      int attempts = 1;
      for (; course.JudgePeak(0.3, blind).verdict() == v1::VERDICT_RETRY; ++attempts)
        ASSERT_EQ(course.NextAttempt().first_sample(), 0);
      EXPECT_EQ(course.state.step(), 1);
      EXPECT_LE(attempts, blind ? 14 : 2) << exponent;
      EXPECT_EQ(course.NextAttempt().loss_scale(), 0x1p15) << exponent;
    }
  }
}

TEST(Adaptive, RemembersAPeakForItsWindowUnlessThatStarvesTheNextBatch) {
  Course course("loss_scale {policy: 'adaptive' window: 10 margin: 3}");
  course.JudgePeak(0.3);
  EXPECT_EQ(course.JudgePeak(8).cause(), v1::CAUSE_GRADIENT_OVERFLOW);
  EXPECT_EQ(course.JudgePeak(8).loss_scale(), 512);
  for (int i = 0; i < 10; ++i) EXPECT_EQ(course.JudgePeak(0.3).loss_scale(), 512);
  for (int i = 0; i < 10; ++i) course.JudgePeak(0.3);
  EXPECT_EQ(course.JudgePeak(1e9).loss_scale(), 0x1p14);
  EXPECT_EQ(course.JudgePeak(1e9).verdict(), v1::VERDICT_APPLY);
  EXPECT_EQ(course.JudgePeak(0.3).cause(), v1::CAUSE_GRADIENT_UNDERFLOW);
  EXPECT_EQ(course.JudgePeak(0.3).loss_scale(), 0x1p14);
}

TEST(Adaptive, AGradientThatIsReallyZeroIsApplied) {
  Course course("");
  for (int i = 0; i < 12; ++i) course.JudgePeak(0);
  EXPECT_GT(course.state.step(), 0);
}

TEST(Training, StepsInOtherTypesUseAScaleOfOneAndDoNotFeedTheScaler) {
  for (const char* precision : {"recipe: 'fp32'", "recipe: 'bf16'", "fp32_warmup_steps: 2"}) {
    Course course(fmt::format("precision {{{}}} loss_scale {{window: 1}}", precision));
    for (const bool overflow : {false, true, false})
      EXPECT_EQ(course.Judge(overflow).loss_scale(), 1);
    EXPECT_EQ(course.state.scaler().scale(), 65536);
    EXPECT_EQ(course.NextAttempt().recipe(), course.spec.precision().recipe());
  }
}

TEST(Training, ASkipMovesTheCursorButNotTheStepOrTheRate) {
  Course course("schedule {warmup_steps: 10} loss_scale {policy: 'torch'}");
  const v1::AttemptEvent skipped = course.Judge(true);
  EXPECT_EQ(skipped.verdict(), v1::VERDICT_SKIP);
  EXPECT_EQ(course.NextAttempt().first_sample(), 16);
  const v1::AttemptEvent applied = course.Judge(false);
  EXPECT_EQ(applied.step(), 1);
  EXPECT_EQ(applied.attempt(), 2);
  EXPECT_EQ(applied.lr(), skipped.lr());
}

TEST(Training, ARetryKeepsTheSamplesWhileTheScaleCanFall) {
  Course course("loss_scale {policy: 'megatron' on_overflow: 'retry' initial: 2}");
  for (int i = 0; i < 2; ++i) EXPECT_EQ(course.Judge(true).verdict(), v1::VERDICT_RETRY);
  EXPECT_EQ(course.NextAttempt().first_sample(), 0);
  EXPECT_EQ(course.Judge(true).verdict(), v1::VERDICT_SKIP);
}

TEST(Training, AFaultOnOneRankIsOneVerdictForAll) {
  Course course("loss_scale {policy: 'torch'}");
  const v1::AttemptEvent attempt =
      course.JudgeReports(std::vector{Trained(1, 1, NAN), Trained(NAN, 1, NAN)}).attempt;
  EXPECT_EQ(attempt.verdict(), v1::VERDICT_SKIP);
  EXPECT_EQ(attempt.cause(), v1::CAUSE_FORWARD_NAN);
  EXPECT_EQ(attempt.rank(), 1);
}

TEST(Training, AWireFaultIsRetriedAtAnotherWireScaleAndTheSameLossScale) {
  for (const char* policy : {"adaptive", "torch"}) {
    Course course(fmt::format("precision {{reduce: 'fp16'}} loss_scale {{policy: '{}'}}", policy));
    const auto judge = [&](double peak) {
      const double on_wire = peak * course.NextAttempt().wire_scale();
      worker::v1::Report report = Trained(1, 1, FitsIn(DType::kF16, 2 * on_wire) ? 1 : INFINITY);
      report.mutable_trained()->set_wire_peak(on_wire);
      report.mutable_trained()->set_stored_peak(10'000);
      const v1::AttemptEvent attempt = course.JudgeReports(std::vector{report, report}).attempt;
      EXPECT_EQ(attempt.loss_scale(), 65536);
      return std::pair(attempt.verdict(), attempt.cause());
    };
    // Each rank's part fits, and their sum does not.
    EXPECT_EQ(judge(40), std::pair(v1::VERDICT_RETRY, v1::CAUSE_WIRE_OVERFLOW));
    EXPECT_EQ(judge(40).first, v1::VERDICT_APPLY);
    EXPECT_EQ(judge(1e-9), std::pair(v1::VERDICT_RETRY, v1::CAUSE_WIRE_UNDERFLOW));
    EXPECT_EQ(judge(1e-9).first, v1::VERDICT_APPLY);
    EXPECT_EQ(course.state.cursor(), 32);
  }
}

TEST(Training, TheLossIsTheMeanOverTokensAndClippingFollowsTheNorm) {
  for (const auto& [limit, factor] :
       {std::pair("2", 0.25), std::pair("9", 1.0), std::pair("0", 1.0)}) {
    Course course(fmt::format("optimizer {{clip_norm: {}}} precision {{recipe: 'fp32'}}", limit));
    const Judgement judgement =
        course.JudgeReports(std::vector{Trained(9, 9, 8), Trained(11, 1, 8)});
    EXPECT_EQ(judgement.attempt.loss(), 2);
    EXPECT_NEAR(judgement.decision.clip_factor(), factor, 1e-6);
  }
}

TEST(Training, EpochsRoundUpToWholeSteps) {
  for (const auto& [epochs, samples, steps] :
       {std::tuple(1.0, 160, 10), {1, 161, 11}, {1.1, 160, 11}, {1e-9, 5, 1}}) {
    v1::JobSpec spec = ResolvedSpecWith();
    spec.clear_steps();
    spec.set_epochs(epochs);
    EXPECT_EQ(testing::Must(MeasureRun(spec, samples, 0)).total_steps, steps);
  }
}

TEST(Schedule, WarmsUpInALineAndThenFollowsItsKind) {
  const auto rates = [](const std::string& schedule) {
    const v1::JobSpec spec =
        ResolvedSpecWith("optimizer {lr: 1} steps: 16 schedule {warmup_steps: 4 " + schedule + "}");
    return std::vector{LearningRate(spec, 1, 16), LearningRate(spec, 4, 16),
                       LearningRate(spec, 9, 16), LearningRate(spec, 16, 16)};
  };
  const auto near = [](const std::vector<double>& values) {
    return ::testing::Pointwise(::testing::DoubleNear(1e-12), values);
  };
  EXPECT_THAT(rates("kind: 'constant'"), near({0.25, 1, 1, 1}));
  EXPECT_THAT(rates("kind: 'linear' min_lr: 0.1"), near({0.25, 1, 0.7, 0.175}));
  EXPECT_THAT(rates("kind: 'cosine' min_lr: 0.2"),
              near({0.25, 1, 0.8, 0.2 + 0.8 * std::pow(std::sin(std::numbers::pi / 24), 2)}));
  EXPECT_THAT(rates("kind: 'inverse_sqrt' min_lr: 0.6"), near({0.25, 1, 2.0 / 3, 0.6}));
}

TEST(Schedule, WsdHoldsThePeakUntilItsDecayAndAWarmUpMayBeAShare) {
  const auto spec_with = [](const std::string& schedule) {
    return testing::ResolvedSpecWith("optimizer {lr: 1} schedule {" + schedule + "}");
  };
  const v1::JobSpec spec = spec_with("kind: 'wsd' warmup_ratio: 0.07");
  for (const auto& [step, rate] :
       {std::pair(1, 1.0 / 7), {7, 1.0}, {50, 1.0}, {91, 1.0}, {92, 0.9}, {100, 0.1}})
    EXPECT_NEAR(LearningRate(spec, step, 100), rate, 1e-12) << step;
  EXPECT_EQ(LearningRate(spec, 4, 101), 0.5);
  EXPECT_EQ(LearningRate(spec_with("kind: 'wsd' decay_steps: 4 min_lr: 0.5"), 99, 100), 0.75);
}

TEST(Schedule, WithNoWarmUpBeginsAtThePeakAndNeverWastesAStep) {
  const v1::JobSpec spec = testing::ResolvedSpecWith("optimizer {lr: 1} schedule {kind: 'linear'}");
  for (int step = 1; step <= 4; ++step) EXPECT_EQ(LearningRate(spec, step, 4), 1.25 - 0.25 * step);
  EXPECT_EQ(LearningRate(spec, 1, 1), 1);
}

}  // namespace
}  // namespace halfstep::coordinator
