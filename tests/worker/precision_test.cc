// Recipes, the wire, parameter groups, and finding the first bad tensor.

#include <cmath>

#include "tests/support/files.h"
#include "tests/worker/small_job.h"
#include "worker/engine/parameters/export.h"

namespace halfstep::testing {
namespace {

using ::testing::Each;

worker::v1::TrainTask Watched(const std::string& recipe, double scale = 0) {
  worker::v1::TrainTask task = Attempt(recipe, 7, 3);
  task.set_wants_peak(FindRecipe(recipe)->scales_loss());
  if (scale > 0) task.set_loss_scale(scale);
  return task;
}

void Multiply(Rank& rank, const std::string& name, float factor) {
  const Tensor master = rank.Parameters().at(name)->master;
  rank.device.Run(kernels::Axpby{.alpha = factor, .x = master, .out = master});
  rank.store->MastersChanged();
}

auto IsFault(v1::Cause cause, const std::string& tensor) {
  return ::testing::AllOf(::testing::Property(&worker::v1::Fault::cause, cause),
                          ::testing::Property(&worker::v1::Fault::tensor, tensor));
}

TEST(Faults, AnActivationPastFp16IsAForwardOverflowInItsLayer) {
  for (const std::string recipe : {"fp16", "fp16_autocast", "fp16_lean", "bf16", "fp32"}) {
    Rank rank(kConfig, WithRecipe(recipe));
    Multiply(rank, "transformer.h.1.mlp.c_fc.weight", 60'000);
    const worker::v1::Trained trained = TrainAlone(rank, Watched(recipe));
    if (FindRecipe(recipe)->scales_loss()) {
      EXPECT_THAT(trained.fault(), IsFault(v1::CAUSE_FORWARD_OVERFLOW, "transformer.h.1.mlp.c_fc"));
    } else {
      EXPECT_TRUE(!trained.has_fault() && std::isfinite(trained.grad_norm())) << recipe;
    }
  }
}

TEST(Faults, AutocastHoldsAResidualStreamThatFp16Cannot) {
  const auto fault = [](const std::string& recipe) {
    nlohmann::json config = kConfig;
    config["resid_pdrop"] = 0;
    Rank rank(config, WithRecipe(recipe));
    Multiply(rank, "transformer.h.0.mlp.c_proj.weight", 60'000);
    return TrainAlone(rank, Watched(recipe)).fault();
  };
  EXPECT_THAT(fault("fp16"), IsFault(v1::CAUSE_FORWARD_OVERFLOW, "transformer.h.0.mlp.c_proj"));
  EXPECT_THAT(fault("fp16_autocast"), IsFault(v1::CAUSE_UNSPECIFIED, ""));
}

TEST(Faults, ThePeakIsMeasuredBeforeRoundingAtEitherEnd) {
  Rank rank(kConfig);
  const worker::v1::Trained usual = TrainAlone(rank, Watched("fp16", 1024));
  EXPECT_FALSE(usual.has_fault());
  // Just past the scale that the peak allows, and just short of it.
  const double limit = 1024 * 65520 / usual.stored_peak();
  EXPECT_FALSE(TrainAlone(rank, Watched("fp16", 0.99 * limit)).has_fault());
  const worker::v1::Trained over = TrainAlone(rank, Watched("fp16", 1.01 * limit));
  EXPECT_THAT(over.fault(), IsFault(v1::CAUSE_GRADIENT_OVERFLOW, usual.peak_tensor()));
  EXPECT_NEAR(over.stored_peak() / 65520, 1.01, 0.005);
  const double huge = TrainAlone(rank, Watched("fp16", 0x1p60)).stored_peak();
  EXPECT_EQ(TrainAlone(rank, Watched("fp16", 0x1p-60)).stored_peak(), huge * 0x1p-120);
}

TEST(Faults, AreFoundAlikeWithTheMonitorsOff) {
  for (const Recipe& recipe : kRecipes) {
    for (const auto& [drill, cause] : {std::pair("gradient_overflow", v1::CAUSE_GRADIENT_OVERFLOW),
                                       {"forward_nan", v1::CAUSE_FORWARD_NAN}}) {
      Rank rank(kConfig, WithRecipe(std::string(recipe.name)));
      for (worker::v1::TrainTask task :
           {Watched(std::string(recipe.name)), Attempt(std::string(recipe.name), 7, 3)}) {
        task.add_drills()->set_fault(drill);
        const worker::v1::Trained trained = TrainAlone(rank, task);
        EXPECT_THAT(trained.fault(), IsFault(cause, "transformer.h.1.mlp.c_proj")) << recipe.name;
        EXPECT_FALSE(std::isfinite(trained.grad_norm()));
      }
    }
  }
}

TEST(Faults, AWeightThatIsNotFiniteIsToldFromOneTooLargeForFp16) {
  Rank rank(kConfig);
  Multiply(rank, "transformer.h.2.ln_1.weight", 70'000);
  const worker::v1::Fault large = TrainAlone(rank, Watched("fp16")).fault();
  EXPECT_THAT(large, IsFault(v1::CAUSE_WEIGHT_TOO_LARGE, "transformer.h.2.ln_1.weight"));
  EXPECT_EQ(large.magnitude(), 70'000);
  EXPECT_FALSE(TrainAlone(rank, Watched("fp32")).has_fault());
  Must(rank.store->CheckFinite());
  Multiply(rank, "transformer.ln_f.bias", NAN);
  EXPECT_THAT(TrainAlone(rank, Watched("fp16")).fault(),
              IsFault(v1::CAUSE_NON_FINITE_WEIGHT, "transformer.ln_f.bias"));
  EXPECT_THAT(rank.store->CheckFinite(),
              FailsWith(StatusCode::kAborted, "transformer.ln_f.bias is not finite"));
}

TEST(Faults, AnUpdateNeverStoresAWeightThatItsMasterCannotHold) {
  for (const auto& [recipe, rate, cause] : {std::tuple("fp32", 3e38, v1::CAUSE_NON_FINITE_WEIGHT),
                                            {"fp16_lean", 1e6, v1::CAUSE_WEIGHT_TOO_LARGE}}) {
    Rank rank(kConfig, WithRecipe(recipe));
    TrainAlone(rank, Watched(recipe));
    rank.trainer.Apply(Step(1, rate));
    EXPECT_THAT(Download(rank.device, rank.store->StateBuffers()[0]).values,
                Each(::testing::Truly([](double value) { return std::isfinite(value); })));
    EXPECT_EQ(TrainAlone(rank, Watched(recipe)).fault().cause(), cause);
    EXPECT_FALSE(rank.store->CheckFinite().ok());
  }
}

TEST(Statistics, ChangeNoBitAndFollowTheScale) {
  Rank rank(kConfig);
  const auto sampled = [&](double scale) {
    worker::v1::TrainTask task = Watched("fp16", scale);
    task.set_wants_segments(true);
    return TrainAlone(rank, task);
  };
  const worker::v1::Trained high = sampled(0x1p14);
  const std::vector<double> gradient = Download(rank.device, rank.store->gradients()).values;
  worker::v1::TrainTask plain = Attempt("fp16", 7, 3);
  plain.set_loss_scale(0x1p14);
  TrainAlone(rank, plain);
  EXPECT_TRUE(Download(rank.device, rank.store->gradients()).values == gradient);

  const worker::v1::Trained low = sampled(0x1p-12);
  ASSERT_EQ(low.segments_size(), 5);
  EXPECT_EQ(low.segments(2).name(), "transformer.h.1");
  EXPECT_EQ(low.segments(2).activation_headroom(), high.segments(2).activation_headroom());
  EXPECT_NEAR(low.segments(2).gradient_headroom() - high.segments(2).gradient_headroom(), 26, 0.2);
  EXPECT_GT(low.segments(2).flushed(), low.segments(2).nonzero() / 10);
  EXPECT_LT(high.segments(2).flushed(), high.segments(2).nonzero() / 1000);
}

TEST(Recipes, TheLeanOneKeepsTwelveBytesAParameterAndLosesNoSmallUpdate) {
  Rank rank(kConfig, WithRecipe("fp16_lean") + "optimizer {weight_decay: 0}");
  TrainAlone(rank, Watched("fp16_lean"));
  EXPECT_EQ(rank.store->bytes(), 12 * rank.store->gradients().columns);
  // Adam's first step moves each weight by the rate, which is a small part of a gain's spacing.
  const Parameter& gain = *rank.Parameters().at("transformer.ln_f.weight");
  const Matrix gradient = Download(rank.device, gain.gradient);
  constexpr int kSteps = 400;
  constexpr double kRate = 0x1p-14;
  for (int step = 1; step <= kSteps; ++step) rank.trainer.Apply(Step(step, kRate));
  const Matrix moved = Download(rank.device, gain.master);
  double mean = 0;
  for (int64_t i = 0; i < gain.columns(); ++i)
    mean +=
        (1 - moved(0, i)) * std::copysign(1, gradient(0, i)) / static_cast<double>(gain.columns());
  EXPECT_NEAR(mean / (kSteps * kRate), 1, 0.15);
}

TEST(Recipes, TheLeanOneSumsALargeEmbeddingsGradientInSlices) {
  nlohmann::json config = kConfig;
  config.update(
      {{"vocab_size", 16'500}, {"n_embd", 72}, {"n_layer", 1}, {"tie_word_embeddings", false}});
  const auto gradient = [&](const std::string& recipe) {
    Rank rank(config, WithRecipe(recipe));
    TrainAlone(rank, Attempt(recipe, 7, 4));
    return Download(rank.device, rank.Parameters().at("transformer.wte.weight")->gradient).values;
  };
  EXPECT_LT(RelativeError(gradient("fp16_lean"), gradient("fp16")), 1e-3);
}

TEST(Recipes, ASumTakesTheScaleTimesTheTargets) {
  Rank rank(kConfig);
  worker::v1::TrainTask task = Watched("fp16", 16);
  task.set_scales_sum(true);
  const worker::v1::Trained sum = TrainAlone(rank, task);
  const worker::v1::Trained mean = TrainAlone(rank, Watched("fp16", 16.0 * sum.scores().weight()));
  EXPECT_EQ(sum.stored_peak(), mean.stored_peak());
  EXPECT_EQ(sum.grad_norm(), mean.grad_norm());
}

TEST(Groups, TheFirstMatchSetsTheRateAndTheDecay) {
  Rank rank(kConfig, R"(optimizer {kind: 'sgd' momentum: 0 weight_decay: 0.5
      groups {match: ['*.h.0.*'] lr_multiplier: 0}
      groups {match: ['*.ln_?.weight', 'transformer.wpe.*'] lr_multiplier: 3 weight_decay: 0.25}})");
  TrainAlone(rank, Attempt("fp32", 7, 7));
  for (const auto& [name, rate, decay] : {std::tuple("transformer.h.0.ln_1.weight", 0.0, 0.0),
                                          {"transformer.h.1.ln_1.weight", 0.3, 0.25},
                                          {"transformer.wpe.weight", 0.3, 0.25},
                                          {"transformer.h.1.ln_1.bias", 0.1, 0},
                                          {"transformer.wte.weight", 0.1, 0.5}}) {
    const Parameter& parameter = *rank.Parameters().at(name);
    Matrix expected = Download(rank.device, parameter.master);
    const Matrix gradient = Download(rank.device, parameter.gradient);
    for (size_t i = 0; i < expected.values.size(); ++i)
      expected.values[i] -= rate * (gradient.values[i] + decay * expected.values[i]);
    rank.trainer.Apply(Step(1, 0.1));
    EXPECT_LT(RelativeError(Download(rank.device, parameter.master).values, expected.values), 1e-6)
        << name;
  }
  EXPECT_THAT(ParameterStore::Create(rank.device, *rank.model,
                                     ResolvedSpecWith("optimizer {groups {match: ['*.bais']}}"),
                                     WeightSource(0)),
              IsRefusedWith("\"*.bais\", which matches no parameter"));
}

TEST(Wire, SumsCorrectlyAtBothEndsOfTheRange) {
  for (const std::string wire : {"fp16", "bf16"}) {
    // The head's gain multiplies nearly every gradient.
    for (const float size : {1e-9F, 1.0F, 1e6F}) {
      const auto errors = OnRanks(3, [&](std::unique_ptr<Communicator> communicator) {
        Rank rank(
            kConfig,
            "precision {recipe: 'fp32' reduce_bucket_bytes: 4096 reduce_check: true reduce: '" +
                wire + "'}");
        Multiply(rank, "transformer.wte.weight", size);
        Multiply(rank, "transformer.ln_f.weight", size);
        worker::v1::TrainTask task = Attempt("fp32", 7, 2);
        const double peak = TrainAlone(rank, task).grad_peak();
        const std::vector<double> whole = Download(rank.device, rank.store->gradients()).values;
        if (wire == "fp16") task.set_wire_scale(std::exp2(std::floor(std::log2(8192 / peak))));
        worker::v1::Trained trained;
        Must(rank.trainer.Train(task, SevenSequences(), *communicator, trained));
        EXPECT_GT(trained.wire_peak(), 0);
        EXPECT_FALSE(trained.has_fault());
        return RelativeError(Download(rank.device, rank.store->gradients()).values, whole);
      });
      EXPECT_THAT(errors, Each(::testing::AllOf(::testing::Gt(1e-5),
                                                ::testing::Lt(wire == "fp16" ? 1e-3 : 8e-3))))
          << wire << size;
    }
  }
}

TEST(Wire, ARankWithoutSamplesRecoversFromASumThatWasNotFinite) {
  OnRanks(2, [](std::unique_ptr<Communicator> communicator) {
    Rank rank(kConfig, "precision {reduce: 'fp16'}");
    worker::v1::TrainTask task = Attempt("fp16", 7, 7);
    for (int drilled = 0; drilled < 2; ++drilled) {
      v1::Drill& drill = *task.add_drills();
      drill.set_fault("forward_nan");
      drill.set_rank(drilled);
    }
    worker::v1::Trained trained;
    Must(rank.trainer.Train(task, SevenSequences(), *communicator, trained));
    task.clear_drills();
    Must(rank.trainer.Train(task, SevenSequences(), *communicator, trained));
    EXPECT_TRUE(std::isfinite(trained.wire_peak()));
    return 0;
  });
}

TEST(Wire, TheCheckNamesABucketThatWasSummedWrongly) {
  // It doubles the third tensor that it is given, which is the second bucket.
  struct Faulty final : Communicator {
    explicit Faulty(Device& used) : device(used) {}
    int rank() const override { return 0; }
    int size() const override { return 1; }
    void AllReduce(const Tensor& tensor) override {
      if (++calls == 3) device.Run(kernels::Axpby{.alpha = 2, .x = tensor, .out = tensor});
    }
    void Broadcast(const Tensor& /*tensor*/, int /*root*/) override {}
    void Reduce(const Tensor& /*tensor*/, int /*root*/) override {}
    void Exchange(const Tensor& /*out*/, const Tensor& /*in*/, int /*peer*/) override {}
    void Join() override {}
    Status status() override { return OkStatus(); }

    Device& device;
    int calls = 0;
  };
  Rank rank(kConfig, "precision {reduce_bucket_bytes: 1 reduce_check: true}");
  Faulty faulty(rank.device);
  worker::v1::Trained trained;
  Must(rank.trainer.Train(Attempt("fp16", 7, 3), SevenSequences(), faulty, trained));
  EXPECT_THAT(trained.fault(),
              IsFault(v1::CAUSE_REDUCE_MISMATCH, "transformer.h.2.mlp.c_proj.bias"));
}

TEST(Wire, AnExactSumFlagsWhatIsNotFiniteAndWhatWouldWrap) {
  Rank rank(kConfig, "precision {recipe: 'fp32' reduce: 'exact'}");
  worker::v1::TrainTask drilled = Attempt("fp32", 7, 3);
  drilled.add_drills()->set_fault("gradient_overflow");
  EXPECT_THAT(TrainAlone(rank, drilled).fault(),
              IsFault(v1::CAUSE_GRADIENT_OVERFLOW, "transformer.h.1.mlp.c_proj"));
  Multiply(rank, "transformer.ln_f.weight", 1e7);
  const worker::v1::Trained large = TrainAlone(rank, Attempt("fp32", 7, 3));
  EXPECT_EQ(large.fault().cause(), v1::CAUSE_WIRE_OVERFLOW);
  EXPECT_FALSE(std::isfinite(large.grad_norm()));
}

TEST(Checkpoints, AWeightTooLargeForTheLeanRecipeIsRefusedByName) {
  const TemporaryFolder folder;
  Rank wide(kConfig);
  Multiply(wide, "transformer.ln_f.weight", 1e5);
  Must(wide.Export(DType::kF32, folder.path()));
  Rank lean(kConfig, WithRecipe("fp16_lean"));
  EXPECT_THAT(
      LoadTensors(lean.device, lean.store->Masters(),
                  Must(StoredTensors::Open(std::array{folder.path() / "model.safetensors"}))),
      IsRefusedWith("transformer.ln_f.weight: it holds 100000, which is too large for FP16"));
  EXPECT_THAT(wide.Export(DType::kF16, folder.path()),
              FailsWith(StatusCode::kOutOfRange, "change export.dtype"));
}

}  // namespace
}  // namespace halfstep::testing
