#include <absl/base/config.h>

#include <atomic>
#include <cmath>
#include <cstdlib>

#include "tests/worker/small_job.h"

namespace {
std::atomic<int64_t> allocations = 0;
}

// A sanitizer has its own operator new, and tells of each use.
#if defined(ABSL_HAVE_THREAD_SANITIZER) || defined(ABSL_HAVE_ADDRESS_SANITIZER)
extern "C" void __sanitizer_malloc_hook(const volatile void* /*memory*/, size_t /*size*/) {
  ++allocations;
}
#else
[[gnu::noinline]] void* operator new(size_t size) {
  ++allocations;
  return std::malloc(size);
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*size*/) noexcept {
  std::free(memory);
}
#endif

namespace halfstep::testing {
namespace {

std::vector<double> Gradient(const worker::v1::TrainTask& task, Communicator& communicator,
                             int64_t bucket_bytes) {
  Rank rank(kConfig, fmt::format("precision {{recipe: '{}' reduce_bucket_bytes: {}}}",
                                 task.recipe(), bucket_bytes));
  worker::v1::Trained trained;
  // The first attempt leaves a gradient that the second must not add to.
  for (int i = 0; i < 2; ++i)
    Must(rank.trainer.Train(task, SevenSequences(), communicator, trained));
  return Download(rank.device, rank.store->gradients()).values;
}

TEST(Trainer, AnyWorkersMicroBatchesAndBucketsGiveTheSameGradient) {
  for (const char* recipe : {"fp32", "fp16", "fp16_autocast", "fp16_lean", "bf16"}) {
    SoloCommunicator alone;
    const std::vector<double> whole = Gradient(Attempt(recipe, 7, 7), alone, 1 << 20);
    for (const int workers : {1, 2, 3}) {
      for (const int micro_size : {1, 2, 3, 4, 5, 6, 7}) {
        SCOPED_TRACE(
            fmt::format("{}, {} workers, micro-batches of {}", recipe, workers, micro_size));
        const auto gradients = OnRanks(workers, [&](std::unique_ptr<Communicator> communicator) {
          return Gradient(Attempt(recipe, 7, micro_size), *communicator,
                          int64_t{1} << (3 * micro_size));
        });
        EXPECT_LT(RelativeError(gradients[0], whole),
                  FindRecipe(recipe)->masters == DType::kF32 ? 1e-6 : 2e-3);
        for (const std::vector<double>& gradient : gradients) EXPECT_TRUE(gradient == gradients[0]);
      }
    }
  }
}

// PyTorch cannot draw our masks, so the derivative through dropout is checked against the loss.
TEST(Trainer, TheGradientWithDropoutIsTheSlopeOfTheLoss) {
  SoloCommunicator alone;
  Rank rank(kConfig, "optimizer {kind: 'sgd' momentum: 0}");
  const auto attempt = [&] {
    worker::v1::Trained trained;
    Must(rank.trainer.Train(Attempt("fp32", 7, 7), SevenSequences(), alone, trained));
    return trained;
  };
  const worker::v1::Trained before = attempt();
  rank.trainer.Apply(Step(1, 1e-3));
  const double fall =
      (before.scores().loss_sum() - attempt().scores().loss_sum()) / before.scores().weight();
  EXPECT_NEAR(fall / (1e-3 * std::pow(before.grad_norm(), 2)), 1, 0.01);
}

TEST(Trainer, EachKindOfDropoutChangesTrainingAndNoneChangesValidation) {
  const auto losses = [](const std::string& key) {
    nlohmann::json config = kConfig;
    for (const std::string other : {"embd_pdrop", "attn_pdrop", "resid_pdrop"})
      config[other] = other == key ? 0.5 : 0;
    Rank rank(config);
    SoloCommunicator alone;
    worker::v1::Trained trained;
    Must(rank.trainer.Train(Attempt("fp32", 7, 7), SevenSequences(), alone, trained));
    worker::v1::EvaluateTask task;
    task.set_recipe("fp32");
    task.set_micro_size(3);
    worker::v1::Scores scores;
    Must(rank.trainer.Evaluate(task, SevenSequences(), ProcessGroups(alone), scores));
    return std::pair(trained.scores().loss_sum(), scores.loss_sum());
  };
  const auto plain = losses("");
  EXPECT_NEAR(plain.first, plain.second, 1e-3);
  for (const char* key : {"embd_pdrop", "attn_pdrop", "resid_pdrop"}) {
    EXPECT_GT(std::abs(losses(key).first - plain.first), 0.05) << key;
    EXPECT_EQ(losses(key).second, plain.second) << key;
  }
}

TEST(Trainer, AScaleThatIsTooLargeReallyOverflowsAndOneTooSmallReallyUnderflows) {
  Rank rank(kConfig);
  SoloCommunicator alone;
  const auto at_scale = [&](double scale) {
    worker::v1::TrainTask task = Attempt("fp16", 7, 7);
    task.set_loss_scale(scale);
    worker::v1::Trained trained;
    Must(rank.trainer.Train(task, SevenSequences(), alone, trained));
    return trained;
  };
  EXPECT_TRUE(std::isfinite(at_scale(0x1p30).scores().loss_sum()));
  EXPECT_FALSE(std::isfinite(at_scale(0x1p30).grad_norm()));
  EXPECT_EQ(at_scale(0x1p30).bad_tensor(), "transformer.ln_f.bias");
  EXPECT_EQ(at_scale(0x1p-30).grad_norm(), 0);
  EXPECT_NEAR(at_scale(0x1p12).grad_norm() / at_scale(0x1p8).grad_norm(), 1, 1e-3);
}

TEST(Trainer, ValidationIsNotSpoiltByLogitsThatAreAllFarFromZero) {
  Rank rank(kConfig);
  for (const NamedTensor& master : rank.store->Masters()) {
    const bool embeds = master.name == "transformer.wte.weight";
    if (!embeds && master.name != "transformer.ln_f.bias") continue;
    const std::array value = {embeds ? 2.0F : 1024.0F};
    for (int64_t at = 0; at < master.data.columns; at += master.shape.back())
      rank.device.Upload(std::as_bytes(std::span(value)), master.data.Columns({at, at + 1}));
  }
  rank.store->MastersChanged();
  const auto loss = [&](const char* recipe) {
    SoloCommunicator alone;
    worker::v1::EvaluateTask task;
    task.set_recipe(recipe);
    task.set_micro_size(3);
    worker::v1::Scores scores;
    Must(rank.trainer.Evaluate(task, SevenSequences(), ProcessGroups(alone), scores));
    return scores.loss_sum() / scores.weight();
  };
  EXPECT_NEAR(loss("fp16"), loss("fp32"), 2e-4);
}

TEST(Trainer, ASteadyStepAllocatesNothing) {
  Rank rank(kConfig);
  SoloCommunicator alone;
  const ListedSequences data = SevenSequences();
  worker::v1::TrainTask task = Attempt("fp16", 7, 3);
  task.set_wants_peak(true);
  worker::v1::Trained trained;
  worker::v1::Decision decision;
  decision.set_step(1);
  const ProcessGroups groups(alone);
  const auto step = [&] {
    Must(rank.trainer.Train(task, data, groups, trained));
    rank.trainer.Apply(decision);
    return std::pair(allocations.load(), rank.device.held_bytes());
  };
  step();
  const auto warm = step();
  ASSERT_GT(warm.first, 0) << "allocations are not being counted";
  EXPECT_EQ(step(), warm);
}

TEST(Trainer, ARankThatRunsOutOfMemoryStillJoinsEveryCollectiveAndCanTryAgain) {
  for (const std::string wire : {"fp32", "fp16", "exact"}) {
    OnRanks(2, [&](std::unique_ptr<Communicator> communicator) {
      Rank rank(kConfig, "precision {reduce_bucket_bytes: 1 reduce: '" + wire + "'}");
      worker::v1::TrainTask task = Attempt("fp16", 7, 2);
      const auto norm = [&]() -> StatusOr<double> {
        worker::v1::Trained trained;
        HS_RETURN_IF_ERROR(rank.trainer.Train(task, SevenSequences(), *communicator, trained));
        return trained.grad_norm();
      };
      const double expected = Must(norm());
      task.add_drills()->set_fault("out_of_memory");
      EXPECT_EQ(absl::IsResourceExhausted(norm().status()), communicator->rank() == 0);
      task.clear_drills();
      EXPECT_EQ(Must(norm()), expected) << wire;
      return 0;
    });
  }
}

TEST(Trainer, AnExactSumHasTheSameBitsOnAnyNumberOfRanks) {
  for (const std::string recipe : {"fp16", "fp32"}) {
    const auto gradient = [&](int workers, const std::string& wire) {
      return OnRanks(workers,
                     [&](std::unique_ptr<Communicator> communicator) {
                       Rank rank(kConfig,
                                 fmt::format("precision {{recipe: '{}' reduce: '{}' reduce_check: "
                                             "true reduce_bucket_bytes: {}}}",
                                             recipe, wire, 1 << (3 * workers)));
                       worker::v1::Trained trained;
                       Must(rank.trainer.Train(Attempt(recipe, 7, 2), SevenSequences(),
                                               *communicator, trained));
                       EXPECT_FALSE(trained.has_fault());
                       return Download(rank.device, rank.store->gradients()).values;
                     })
          .back();
    };
    const std::vector<double> alone = gradient(1, "exact");
    for (const int workers : {2, 3, 5}) EXPECT_TRUE(gradient(workers, "exact") == alone) << workers;
    EXPECT_LT(RelativeError(alone, gradient(1, "fp32")), 1e-6);
    EXPECT_FALSE(gradient(3, "fp32") == gradient(1, "fp32"));
  }
}

TEST(Gloo, ACollectiveWhosePeerHasFrozenEndsWithTheGeneration) {
  std::signal(SIGPIPE, SIG_IGN);
  Rendezvous rendezvous([](const std::string&, const std::string&) {});
  const auto connect = [&](int rank) {
    return Must(ConnectGloo(rendezvous, rank, 2, "127.0.0.1", cpu::MakeBackend(1)));
  };
  auto connecting = std::async(std::launch::async, connect, 1);
  const std::unique_ptr<Communicator> survivor = connect(0);
  const std::unique_ptr<Communicator> frozen = connecting.get();
  std::vector<float> values(1000);
  survivor->AllReduce(
      Tensor::Dense(std::as_writable_bytes(std::span(values)).data(), DType::kF32, 1, 1000));
  auto joined = std::async(std::launch::async, [&] { survivor->Join(); });
  EXPECT_EQ(joined.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  rendezvous.Cancel();
  joined.get();
  EXPECT_THAT(survivor->status(), FailsWith(StatusCode::kUnavailable, "the generation ended"));
}

TEST(Gloo, WhenOneRankLeavesEveryOtherGetsAnErrorInsteadOfWaiting) {
  const auto statuses = OnRanks(4, [](std::unique_ptr<Communicator> communicator) {
    std::vector<float> values(1000);
    const Tensor tensor =
        Tensor::Dense(std::as_writable_bytes(std::span(values)).data(), DType::kF32, 1, 1000);
    for (int i = 0; i < (communicator->rank() == 0 ? 1 : 3); ++i) communicator->AllReduce(tensor);
    communicator->Join();
    return communicator->status();
  });
  for (const int rank : {1, 2, 3})
    EXPECT_THAT(statuses[rank], FailsWith(StatusCode::kUnavailable, "lost the connection"));
}

}  // namespace
}  // namespace halfstep::testing
