#include <hwy/targets.h>

#include <atomic>
#include <cmath>

#include "common/float16.h"
#include "kernels/cpu/backend.h"
#include "kernels/cpu/method.h"
#include "kernels/cpu/thread_pool.h"
#include "tests/kernels/amx_model.h"
#include "tests/kernels/cases.h"
#include "tests/support/status.h"

namespace halfstep::testing {
namespace {

// Limits Highway to `set`. Returns false if this processor does not have it.
bool UseOnly(const std::string& set) {
  // Better instruction sets have lower bits.
  int64_t wanted = set == "Avx2" ? HWY_AVX2 : HWY_AVX3;
  if (set == "Portable") wanted = ~(2 * HWY_AVX2 - 1);
  const int64_t usable = hwy::SupportedTargets() & wanted;
  hwy::SetSupportedTargetsForTest(usable);
  return usable != 0;
}

class CpuKernels : public ::testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void TearDown() override {
    hwy::SetSupportedTargetsForTest(0);
    cpu::processor_for_test.reset();
  }

  static void ExpectRightAndRepeatable() {
    const std::string kernel = std::get<1>(GetParam());
    Device one(cpu::MakeBackend(1));
    Device three(cpu::MakeBackend(3));
    EXPECT_TRUE(RunKernelCases(one, kernel) == RunKernelCases(three, kernel));
  }
};

std::string NameOfCase(const ::testing::TestParamInfo<CpuKernels::ParamType>& entry) {
  return std::get<0>(entry.param) + std::get<1>(entry.param);
}

TEST_P(CpuKernels, AgreeWithTheOracleAndGiveTheSameBitsOnAnyNumberOfThreads) {
  if (!UseOnly(std::get<0>(GetParam()))) GTEST_SKIP() << "this processor lacks those instructions";
  cpu::processor_for_test = cpu::Processor();
  ExpectRightAndRepeatable();
}

INSTANTIATE_TEST_SUITE_P(All, CpuKernels,
                         ::testing::Combine(::testing::Values("Avx512", "Avx2", "Portable"),
                                            ::testing::ValuesIn(KernelNames())),
                         NameOfCase);

// The kernels that have matrix products, on the units other than FP32's.
using CpuUnits = CpuKernels;

TEST_P(CpuUnits, TheWaysOfZenAgreeWithTheOracle) {
  const std::string set = std::get<0>(GetParam());
  // Below AVX-512, multiply-adds stand in for the instruction.
  if (!UseOnly(set) || (set == "Avx512" && !cpu::ThisProcessor().has_bf16_dot))
    GTEST_SKIP() << "this processor lacks those instructions";
  cpu::processor_for_test = {.vendor = "amd", .has_bf16_dot = true};
  ExpectRightAndRepeatable();
}

TEST_P(CpuUnits, AmxAgreesWithTheOracle) {
  if (!UseOnly(std::get<0>(GetParam()))) GTEST_SKIP() << "this processor lacks those instructions";
  if (const char* obstacle = AsIfAmx::Obstacle()) GTEST_SKIP() << obstacle;
  const AsIfAmx amx;
  const int64_t before = AsIfAmx::modelled_products();
  ExpectRightAndRepeatable();
  EXPECT_NE(amx.is_real(), AsIfAmx::modelled_products() > before);
}

INSTANTIATE_TEST_SUITE_P(All, CpuUnits,
                         ::testing::Combine(::testing::Values("Avx512", "Avx2"),
                                            ::testing::Values("Matmul", "Attention",
                                                              "RangeLimits")),
                         NameOfCase);

TEST(CpuAmx, MultipliesEveryFp16ValueExactly) {
  if (const char* obstacle = AsIfAmx::Obstacle()) GTEST_SKIP() << obstacle;
  const AsIfAmx amx;
  Device device(cpu::MakeBackend(1));
  Rig rig(device, DType::kF16, Rig::Layout::kDense);
  const Matrix all(1 << 16, 1, [](int64_t bits, int64_t) { return FloatFromF16(bits); });
  const std::array<double, 6> factors = {0, -1, 0x1p-24, 65504, 0x1.554p-2, INFINITY};
  const Matrix some(1, factors.size(), [&](int64_t, int64_t i) { return factors[i]; });
  const Tensor values = rig.Put(DType::kF16, all);
  const Tensor others = rig.Put(DType::kF16, some);
  for (const bool on_the_right : {false, true}) {
    const Tensor out = on_the_right ? rig.Output(DType::kF32, some.columns, all.rows)
                                    : rig.Output(DType::kF32, all.rows, some.columns);
    device.Run(kernels::Matmul{.a = on_the_right ? others : values,
                               .b = on_the_right ? values : others,
                               .transpose_a = on_the_right,
                               .transpose_b = on_the_right,
                               .out = out});
    const Matrix actual = rig.Get(out);
    for (int64_t bits = 0; bits < all.rows; ++bits) {
      for (int64_t i = 0; i < some.columns; ++i) {
        const double expected = all(bits, 0) * factors[i];
        const double got = on_the_right ? actual(i, bits) : actual(bits, i);
        ASSERT_TRUE(got == expected || (std::isnan(got) && std::isnan(expected)))
            << all(bits, 0) << " x " << factors[i] << " gave " << got;
      }
    }
  }
}

TEST(CpuMethods, GoByTheKindOfProcessorAndNotByItsInstructionsAlone) {
  using cpu::Unit;
  const auto units = [](const cpu::Processor& processor) {
    return std::array{cpu::MethodFor(DType::kF32, processor).unit,
                      cpu::MethodFor(DType::kF16, processor).unit,
                      cpu::MethodFor(DType::kBF16, processor).unit};
  };
  EXPECT_EQ(units({"amd", true}), (std::array{Unit::kFma, Unit::kFma, Unit::kBF16Dot}));
  EXPECT_EQ(units({"intel", true}), (std::array{Unit::kFma, Unit::kFma, Unit::kFma}));
  EXPECT_EQ(units({"intel", true, true}), (std::array{Unit::kFma, Unit::kAmx, Unit::kAmx}));
  EXPECT_EQ(units({"amd"}), units({}));
}

TEST(ThreadPool, RunsEveryTaskOnceInEveryRound) {
  cpu::ThreadPool pool(4);
  for (int64_t round = 0; round < 3000; ++round) {
    std::vector<std::atomic<int>> runs(round % 9);
    pool.Run(std::ssize(runs), [&](int64_t task, cpu::Scratch& /*scratch*/) { ++runs[task]; });
    for (const std::atomic<int>& count : runs) ASSERT_EQ(count, 1);
  }
}

TEST(ThreadPool, LetsATaskWaitForTheOneBeforeItInItsGroup) {
  constexpr int64_t kGroup = 3;
  cpu::ThreadPool pool(4);
  for (int64_t round = 0; round < 500; ++round) {
    std::vector<std::atomic<int64_t>> turns(round % 7);
    const auto take_turn = [&](int64_t task, cpu::Scratch& /*scratch*/) {
      while (turns[task / kGroup] != task % kGroup) std::this_thread::yield();
      ++turns[task / kGroup];
    };
    pool.Run(kGroup * std::ssize(turns), take_turn, kGroup);
    for (const std::atomic<int64_t>& turn : turns) ASSERT_EQ(turn, kGroup);
  }
}

TEST(Device, ReusesReleasedMemory) {
  Device device(cpu::MakeBackend(1));
  const std::byte* first = device.Allocate(DType::kF16, 100, 1000).data;
  const int64_t held = device.held_bytes();
  EXPECT_EQ(device.Allocate(DType::kF16, 101, 1000).data, first);
  EXPECT_EQ(device.held_bytes(), held);
  device.Reset();
  EXPECT_EQ(device.held_bytes(), 0);
}

TEST(Device, ReportsAFailedAllocationAtTheNextDownloadAndRecovers) {
  Device device(cpu::MakeBackend(1));
  const Array small = device.Allocate(DType::kF32, 1, 1);
  const Array huge = device.Allocate(DType::kF32, 1 << 24, 1 << 24);
  device.Run(kernels::Axpby{.x = huge, .out = huge});
  std::array<std::byte, 4> bytes{};
  EXPECT_THAT(device.Download(small, bytes),
              FailsWith(StatusCode::kResourceExhausted, "cannot allocate 1024.0 TiB"));
  device.Reset();
  device.Zero(small);
  EXPECT_EQ(Download(device, small)(0, 0), 0);
}

TEST(DeviceDeathTest, StopsAtShapesThatDoNotFit) {
  Device device(cpu::MakeBackend(1));
  const Array a = device.Allocate(DType::kF32, 2, 3);
  EXPECT_DEATH(device.Run(kernels::Matmul{.a = a, .b = a, .out = a}), "internal error");
}

}  // namespace
}  // namespace halfstep::testing
