#include <numeric>

#include "tests/kernels/cases.h"
#include "tests/kernels/checks.h"
#include "tests/kernels/gpu.h"
#include "tests/kernels/oracle.h"
#include "tests/worker/model_fixture.h"
#include "worker/tools/self_test.h"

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
                         ::testing::Values("gpt_neox", "llama", "mistral", "qwen2", "qwen3",
                                           "qwen3_biased", "bart", "bert", "albert", "electra"),
                         [](const auto& entry) { return entry.param; });

TEST_F(Cuda, FindsTheFaultsAndTheStatisticsThatTheCpuDoes) {
  const auto attempt = [](Rank& rank, double scale, const std::string& drill) {
    worker::v1::TrainTask task = Attempt("fp16", 4, 4);
    task.set_loss_scale(scale);
    task.set_wants_peak(true);
    task.set_wants_segments(true);
    if (!drill.empty()) task.add_drills()->set_fault(drill);
    SoloCommunicator alone;
    worker::v1::Trained trained;
    Must(rank.trainer.Train(task, kSmallData, alone, trained));
    return trained;
  };
  Rank cpu(kSmallConfig);
  Rank gpu(kSmallConfig, "", OpenGpu());
  for (const auto& [scale, drill] :
       {std::pair(0x1p30, ""), {1, "forward_nan"}, {1, "gradient_overflow"}}) {
    const worker::v1::Fault expected = attempt(cpu, scale, drill).fault();
    const worker::v1::Fault actual = attempt(gpu, scale, drill).fault();
    EXPECT_NE(actual.cause(), v1::CAUSE_UNSPECIFIED);
    EXPECT_EQ(std::pair(actual.cause(), actual.tensor()),
              std::pair(expected.cause(), expected.tensor()));
  }
  const worker::v1::Trained expected = attempt(cpu, 0x1p-8, "");
  const worker::v1::Trained actual = attempt(gpu, 0x1p-8, "");
  for (int i = 0; i < expected.segments_size(); ++i) {
    EXPECT_NEAR(actual.segments(i).activation_headroom(),
                expected.segments(i).activation_headroom(), 0.05);
    EXPECT_NEAR(actual.segments(i).gradient_headroom(), expected.segments(i).gradient_headroom(),
                0.05);
  }
  EXPECT_GT(actual.segments(1).flushed(), 0);
  EXPECT_NEAR(actual.segments(1).nonzero(), expected.segments(1).nonzero(),
              0.02 * expected.segments(1).nonzero());
}

TEST_F(Cuda, GivesTheMagnitudeOfAnOverflowInAProduct) {
  // With weights this large, a product is the first to overflow.
  nlohmann::json config = kSmallConfig;
  config["initializer_range"] = 2;
  for (const char* recipe : {"fp16", "fp16_autocast", "fp16_lean"}) {
    SCOPED_TRACE(recipe);
    const auto attempt = [&](Rank rank) {
      worker::v1::TrainTask task = Attempt(recipe, 4, 2);
      task.set_loss_scale(0x1p18);
      task.set_wants_peak(true);
      SoloCommunicator alone;
      worker::v1::Trained trained;
      Must(rank.trainer.Train(task, kSmallData, alone, trained));
      return trained;
    };
    const worker::v1::Trained expected = attempt(Rank(config, WithRecipe(recipe)));
    const worker::v1::Trained actual = attempt(Rank(config, WithRecipe(recipe), OpenGpu()));
    ASSERT_EQ(expected.fault().tensor(), "transformer.ln_f");
    EXPECT_EQ(actual.fault().tensor(), expected.fault().tensor());
    EXPECT_NEAR(actual.fault().magnitude() / expected.fault().magnitude(), 1, 0.05);
    EXPECT_NEAR(actual.stored_peak() / expected.stored_peak(), 1, 0.05);
  }
}

// Runs attention, forward and backward, and returns what the back end says was slow about it.
std::set<std::string> SlowPathsOfAttention(Device& gpu, DType dtype, int64_t head_size) {
  Rig rig(gpu, dtype, Rig::Layout::kPadded);
  // Among very few keys one takes nearly all the weight, and the gradients are mostly rounding.
  CheckAttention(rig, {.query_lengths = {17}, .heads = 2, .head_size = head_size});
  rig.Finish();
  return gpu.backend().TakeSlowPaths();
}

TEST_F(Cuda, AttentionIsOnTensorCoresForEveryMultipleOf8UpTo256AndSaysWhenItIsNot) {
  using ::testing::ElementsAre;
  using ::testing::HasSubstr;
  using ::testing::IsEmpty;
  const std::unique_ptr<Device> gpu = OpenGpu();
  for (int64_t head_size = 8; head_size <= 256; head_size += 8) {
    SCOPED_TRACE(head_size);
    const std::optional<virtual_gpu::Counters> before = Counters();
    EXPECT_THAT(SlowPathsOfAttention(*gpu, DType::kF16, head_size), IsEmpty());
    EXPECT_TRUE(!before || Counters()->tensor_core_products > before->tensor_core_products);
  }
  EXPECT_THAT(SlowPathsOfAttention(*gpu, DType::kF32, 20), IsEmpty());
  EXPECT_THAT(SlowPathsOfAttention(*gpu, DType::kF16, 20),
              ElementsAre(HasSubstr("without tensor cores")));
  EXPECT_THAT(SlowPathsOfAttention(*gpu, DType::kF16, 264), ElementsAre(HasSubstr("heads of 264")));
  const bool turing = gpu->traits().description.find("sm_75") != std::string::npos;
  EXPECT_EQ(SlowPathsOfAttention(*gpu, DType::kBF16, 64).size(), turing ? 1 : 0);
}

TEST_F(Cuda, AProductTakesTheNextAlgorithmAndSaysWhenThereIsNone) {
  if (!Counters()) GTEST_SKIP() << "only the virtual GPU's cuBLASLt refuses on cue";
  const std::unique_ptr<Device> gpu = OpenGpu();
  Rig rig(*gpu, DType::kF16, Rig::Layout::kPadded);
  CheckMatmul(rig, 7, 8, 8);
  EXPECT_THAT(gpu->backend().TakeSlowPaths(), ::testing::IsEmpty());
  CheckMatmul(rig, 3, 8, 8);
  EXPECT_THAT(gpu->backend().TakeSlowPaths(),
              ::testing::ElementsAre(::testing::HasSubstr("cuBLASLt has no algorithm")));
}

TEST_F(Cuda, TensorsNeverTakeTheReserve) {
  const std::unique_ptr<Device> gpu = OpenGpu();
  const int64_t total = gpu->traits().memory_bytes;
  gpu->Allocate(DType::kF16, 1, (total - Backend::GpuReserveBytes(total)) / 2 + 1);
  EXPECT_THAT(gpu->status(), FailsWith(StatusCode::kResourceExhausted, "tensors may take"));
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

}  // namespace
}  // namespace halfstep::testing
