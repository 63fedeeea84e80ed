#include <future>
#include <numeric>

#include "tests/kernels/cases.h"
#include "tests/kernels/gpu.h"
#include "tests/kernels/oracle.h"
#include "tests/support/files.h"
#include "tests/worker/model_fixture.h"
#include "worker/runtime/replica.h"
#include "worker/runtime/self_test.h"

namespace halfstep::testing {
namespace {

class CudaKernels : public GpuTest, public ::testing::WithParamInterface<std::string> {};

TEST_P(CudaKernels, AgreeWithTheOracle) {
  const std::unique_ptr<Device> gpu = OpenGpu();
  const std::vector<std::byte> bytes = RunKernelCases(*gpu, GetParam());
  // The virtual GPU has one schedule, and proves instead that no other could differ.
  if (!Counters()) {
    EXPECT_TRUE(RunKernelCases(*gpu, GetParam()) == bytes) << "the bits do not repeat";
  }
}

INSTANTIATE_TEST_SUITE_P(All, CudaKernels, ::testing::ValuesIn(KernelNames()),
                         [](const auto& entry) { return entry.param; });

using Cuda = GpuTest;

const nlohmann::json kConfig = {{"model_type", "gpt2"}, {"n_layer", 2},     {"n_embd", 32},
                                {"n_head", 1},          {"vocab_size", 23}, {"n_positions", 8}};
const ListedSequences kData({{1, 2, 3, 4, 5}, {6, 7}, {8, 9, 1}, {2, 2, 2, 2}});

TEST_F(Cuda, TrainsAsTheCpuDoes) { Must(CompareWithCpu(*OpenGpu(1))); }

class CudaModels : public GpuTest, public ::testing::WithParamInterface<std::string> {};

TEST_P(CudaModels, MatchTransformers) {
  const ModelFixture fixture(GetParam());
  Rank narrow(fixture.Spec(""), OpenGpu());
  fixture.ExpectLossAndGradients(narrow, 2e-2);
  if (!fixture.Has("generated")) return;
  Rank wide(fixture.Spec(WithRecipe("fp32")), OpenGpu());
  fixture.ExpectGenerated(wide);
}

INSTANTIATE_TEST_SUITE_P(All, CudaModels,
                         ::testing::Values("gpt_neox", "llama", "qwen2", "bart", "bert", "albert",
                                           "electra"),
                         [](const auto& entry) { return entry.param; });

TEST_F(Cuda, FindsTheFaultsAndTheStatisticsThatTheCpuDoes) {
  const auto attempt = [](Rank& rank, double scale, const std::string& drill) {
    v1::TrainTask task = Attempt("fp16", 4, 4);
    task.set_loss_scale(scale);
    task.set_wants_peak(true);
    task.set_wants_segments(true);
    if (!drill.empty()) task.add_drills()->set_fault(drill);
    SoloCommunicator alone;
    v1::Trained trained;
    Must(rank.trainer.Train(task, kData, alone, trained));
    return trained;
  };
  Rank cpu(kConfig);
  Rank gpu(kConfig, "", OpenGpu());
  for (const auto& [scale, drill] :
       {std::pair(0x1p30, ""), {1, "forward_nan"}, {1, "gradient_overflow"}}) {
    const v1::Fault expected = attempt(cpu, scale, drill).fault();
    const v1::Fault actual = attempt(gpu, scale, drill).fault();
    EXPECT_NE(actual.cause(), v1::CAUSE_UNSPECIFIED);
    EXPECT_EQ(std::pair(actual.cause(), actual.tensor()),
              std::pair(expected.cause(), expected.tensor()));
  }
  const v1::Trained expected = attempt(cpu, 0x1p-8, "");
  const v1::Trained actual = attempt(gpu, 0x1p-8, "");
  for (int i = 0; i < expected.segments_size(); ++i) {
    EXPECT_NEAR(actual.segments(i).activation_headroom(),
                expected.segments(i).activation_headroom(), 0.05);
    EXPECT_NEAR(actual.segments(i).gradient_headroom(), expected.segments(i).gradient_headroom(),
                0.05);
  }
  EXPECT_GT(actual.segments(1).flushed(), 0);
}

TEST_F(Cuda, UsesTf32OnlyWhenAskedTo) {
  const std::unique_ptr<Device> gpu = OpenGpu();
  Rig rig(*gpu, DType::kF32, Rig::Layout::kPadded);
  const kernels::Matmul args{
      .a = rig.Normal(256, 256), .b = rig.Normal(256, 256), .out = rig.Output(256, 256)};
  const auto error = [&] {
    gpu->Run(args);
    return RelativeError(rig.Get(args.out).values,
                         oracle::Product(rig.Get(args.a), rig.Get(args.b)).values);
  };
  EXPECT_LT(error(), 2e-6);
  if (const Status allowed = gpu->backend().AllowTf32(true); !allowed.ok())
    GTEST_SKIP() << Message(allowed);
  EXPECT_THAT(error(), ::testing::AllOf(::testing::Gt(2e-5), ::testing::Lt(2e-3)));
}

TEST_F(Cuda, CopiesMoreThanItsStagingHolds) {
  const std::unique_ptr<Device> gpu = OpenGpu();
  std::vector<int32_t> values(300'001);
  std::vector<int32_t> back(values.size());
  const Array array = gpu->Allocate(DType::kI32, 1, std::ssize(values));
  for (int32_t round = 0; round < 40; ++round) {
    std::iota(values.begin(), values.end(), round);
    gpu->Upload(std::as_bytes(std::span(values)), array);
  }
  Must(gpu->Download(array, std::as_writable_bytes(std::span(back))));
  EXPECT_TRUE(back == values);
}

TEST_F(Cuda, RecoversFromRunningOutOfMemory) {
  const std::unique_ptr<Device> gpu = OpenGpu();
  gpu->Allocate(DType::kF32, 1 << 20, 1 << 20);
  EXPECT_THAT(gpu->Synchronize(),
              FailsWith(StatusCode::kResourceExhausted, "the GPU is out of memory"));
  Must(gpu->backend().Health());
  gpu->Reset();
  RunKernelCases(*gpu, "GradientStatistics");
}

TEST_F(Cuda, RanksOnTheirOwnCardsAndOnASharedOneSum) {
  const std::array gpus = {OpenGpu(0), OpenGpu(1), OpenGpu(0)};
  Must(TryAllReduce(std::array{gpus[0].get(), gpus[1].get()}));
  Must(TryAllReduce(std::array{gpus[0].get(), gpus[2].get()}));
}

TEST_F(Cuda, ACollectiveWhosePeerNeverComesEndsWithTheGeneration) {
  if (Must(CountGpus()) < 2) GTEST_SKIP() << "NCCL needs two GPUs";
  const std::array gpus = {OpenGpu(0), OpenGpu(1)};
  const auto rendezvous =
      std::make_shared<Rendezvous>([](const std::string&, const std::string&) {});
  auto idle =
      std::async(std::launch::async, [&] { return Must(Connect(*gpus[1], rendezvous, 1, 2, "")); });
  const std::unique_ptr<Communicator> communicator = Must(Connect(*gpus[0], rendezvous, 0, 2, ""));
  const std::unique_ptr<Communicator> peer = idle.get();
  auto waiter = std::async(std::launch::async, [&] {
    const Array array = gpus[0]->UploadRow<float>(DType::kF32, std::vector<float>(8));
    communicator->AllReduce(array);
    communicator->Join();
    Must(gpus[0]->Synchronize());
    return communicator->status();
  });
  EXPECT_EQ(waiter.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  rendezvous->Cancel();
  EXPECT_THAT(waiter.get(), FailsWith(StatusCode::kUnavailable, "the generation ended"));
}

TEST_F(Cuda, AStateTransferThatIsCutShortLeavesACurrentReplicaAsItWas) {
  if (!Counters()) GTEST_SKIP() << "only the virtual GPU shows when the transfer has begun";
  const TemporaryFolder folder;
  folder.Write("train.txt", "enough text for one window");
  v1::FormTask form;
  *form.mutable_spec() = ResolvedSpecWith();
  for (const char* key : {"n_layer", "n_embd", "n_head", "n_positions"}) {
    (*form.mutable_spec()->mutable_model()->mutable_config()->mutable_fields())[key]
        .set_number_value(1);
  }
  form.set_volume(folder.path());
  form.set_size(1);
  const std::array gpus = {OpenGpu(0), OpenGpu(1)};
  const std::unique_ptr<Replica> replica = Must(Replica::Create(*gpus[1], form));
  const auto rendezvous =
      std::make_shared<Rendezvous>([](const std::string&, const std::string&) {});
  v1::Report report;
  const auto weights = [&] {
    Must(replica->Join(form, rendezvous, "", *report.mutable_formed()));
    v1::Plan plan;
    plan.mutable_export_()->set_staging(folder.path());
    Must(replica->Run(plan, report));
    return folder.Read("model.safetensors");
  };
  const std::string before = weights();

  form.set_keep_replica(true);
  v1::FormTask transfer = form;
  transfer.set_size(2);
  transfer.set_rank(1);
  transfer.set_peer_rank(0);
  const int64_t launches = Counters()->launches;
  auto joined = std::async(std::launch::async, [&] {
    return replica->Join(transfer, rendezvous, "", *report.mutable_formed());
  });
  const std::unique_ptr<Communicator> silent_source = Must(Connect(*gpus[0], rendezvous, 0, 2, ""));
  while (Counters()->launches == launches) std::this_thread::yield();
  rendezvous->Cancel();
  EXPECT_TRUE(absl::IsUnavailable(joined.get()));
  EXPECT_TRUE(weights() == before);
}

// At about 5 microseconds each, the host launches a block of GPT-2 124M in a fifth of the time that
// an H100 needs for 8,192 tokens of it. Both times are estimates.
TEST_F(Cuda, ABlockTakesFewLaunches) {
  if (!Counters()) GTEST_SKIP() << "only the virtual GPU counts";
  const auto launches = [](int blocks) {
    nlohmann::json config = kConfig;
    config["n_layer"] = blocks;
    Rank rank(config, "", OpenGpu());
    v1::TrainTask task = Attempt("fp16", 4, 4);
    task.set_wants_peak(true);
    SoloCommunicator alone;
    v1::Trained trained;
    const int64_t before = Counters()->launches;
    Must(rank.trainer.Train(task, kData, alone, trained));
    return Counters()->launches - before;
  };
  EXPECT_LE(launches(2) - launches(1), 40);
}

TEST_F(Cuda, ASteadyStepOverNcclAllocatesNothingAndWaitsOnce) {
  if (!Counters()) GTEST_SKIP() << "only the virtual GPU counts";
  const auto rendezvous =
      std::make_shared<Rendezvous>([](const std::string&, const std::string&) {});
  const std::string settings = "precision {reduce: 'fp16' reduce_bucket_bytes: 1}";
  std::array ranks = {Rank(kConfig, settings, OpenGpu(0)), Rank(kConfig, settings, OpenGpu(1))};
  std::array<std::unique_ptr<Communicator>, 2> communicators;
  const auto on_both = [](const auto& body) {
    auto other = std::async(std::launch::async, body, 1);
    body(0);
    other.get();
  };
  on_both([&](int rank) {
    communicators[rank] = Must(Connect(ranks[rank].device, rendezvous, rank, 2, ""));
  });
  v1::Trained alone;
  SoloCommunicator solo;
  Must(Rank(kConfig).trainer.Train(Attempt("fp16", 4, 1), kData, solo, alone));
  const auto step = [&](int rank) {
    v1::Trained trained;
    v1::TrainTask task = Attempt("fp16", 4, 1);
    task.set_wants_peak(true);
    Must(ranks[rank].trainer.Train(task, kData, *communicators[rank], trained));
    EXPECT_NEAR(trained.grad_norm(), alone.grad_norm(), 0.01 * alone.grad_norm());
    ranks[rank].trainer.Apply(Step(1, 0));
  };
  on_both(step);
  const virtual_gpu::Counters before = *Counters();
  on_both(step);
  EXPECT_EQ(Counters()->allocations, before.allocations);
  EXPECT_EQ(Counters()->host_waits, before.host_waits + 2);
  EXPECT_GT(Counters()->tensor_core_products, before.tensor_core_products);
}

}  // namespace
}  // namespace halfstep::testing
