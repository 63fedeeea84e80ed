// Shows that each of the virtual GPU's checks fires on a planted bug, and not on the same code
// without it.

#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>
#include <nccl.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <functional>
#include <future>

#include "tests/virtual_gpu/checks/planted_bugs.h"
#include "tests/virtual_gpu/machine/counters.h"
#include "tests/virtual_gpu/machine/violation.h"

namespace halfstep::virtual_gpu {
namespace {

constexpr size_t kBytes = 64 * sizeof(float);

float* Allocate(size_t bytes) {
  void* memory = nullptr;
  cudaMalloc(&memory, bytes);
  return static_cast<float*>(memory);
}

// A stream, and 64 zeros on the device.
struct Gpu {
  explicit Gpu(int device = 0) {
    cudaSetDevice(device);
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
    cudaHostAlloc(&pinned, kBytes, cudaHostAllocDefault);
    data = Allocate(kBytes);
    cudaMemsetAsync(data, 0, kBytes, stream);
  }

  cudaError_t Launch(const std::string& name, bool wrong = false, dim3 grid = 1, dim3 block = 64,
                     size_t shared_bytes = 0) const {
    PlantedArguments arguments{data, wrong};
    std::array<void*, 1> pointers = {&arguments};
    return cudaLaunchKernel(PlantedKernel(name), grid, block, pointers.data(), shared_bytes,
                            stream);
  }

  cudaError_t Wait() const {
    cudaError_t state = cudaErrorNotReady;
    while (state == cudaErrorNotReady) state = cudaStreamQuery(stream);
    return state;
  }

  cudaStream_t stream = nullptr;
  cudaEvent_t event = nullptr;
  void* pinned = nullptr;
  float* data = nullptr;
};

ncclResult_t Finish(ncclComm_t communicator) {
  ncclResult_t state = ncclInProgress;
  while (state == ncclInProgress) ncclCommGetAsyncError(communicator, &state);
  return state;
}

// Two ranks, in this one thread.
struct Pair {
  explicit Pair(int second_device = 1) : gpus{Gpu(0), Gpu(second_device)} {
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    for (const int rank : {0, 1}) {
      cudaSetDevice(rank * second_device);
      ncclCommInitRankConfig(&ranks[rank], 2, id, rank, &config);
    }
    Finish(ranks[0]);
    result = Finish(ranks[1]);
  }

  ncclResult_t AllReduce(int rank, size_t count = 64) const {
    return ncclAllReduce(gpus[rank].data, gpus[rank].data, count, ncclFloat32, ncclSum, ranks[rank],
                         gpus[rank].stream);
  }

  std::array<Gpu, 2> gpus;
  std::array<ncclComm_t, 2> ranks{};
  ncclResult_t result = ncclSuccess;
};

// D = A A, for the 4 by 4 matrix at `a`.
cublasStatus_t Square(const Gpu& gpu, const float* a, float* d, size_t workspace_bytes = 1024,
                      int64_t leading = 4) {
  cublasLtHandle_t handle = nullptr;
  cublasLtMatmulDesc_t operation = nullptr;
  cublasLtMatrixLayout_t layout = nullptr;
  cublasLtMatmulPreference_t preference = nullptr;
  cublasLtCreate(&handle);
  cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  cublasLtMatrixLayoutCreate(&layout, CUDA_R_32F, 4, 4, leading);
  cublasLtMatmulPreferenceCreate(&preference);
  const uint64_t promised = 1024;
  cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                       &promised, sizeof(promised));
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  cublasLtMatmulAlgoGetHeuristic(handle, operation, layout, layout, layout, layout, preference, 1,
                                 &best, &found);
  const float alpha = 1;
  const float beta = 0;
  return cublasLtMatmul(handle, operation, &alpha, a, layout, a, layout, &beta, d, layout, d,
                        layout, &best.algo, Allocate(promised), workspace_bytes, gpu.stream);
}

struct Bug {
  const char* name;
  const char* message;
  std::function<void(Gpu& gpu, bool wrong)> run;
};

Bug InKernel(const char* name, const char* message, dim3 grid = 1) {
  return {name, message, [=](Gpu& gpu, bool wrong) { gpu.Launch(name, wrong, grid); }};
}

Bug NotModelled(const char* name, const char* message) {
  return {name, message, [=](Gpu& gpu, bool wrong) { gpu.Launch(wrong ? name : "Increment"); }};
}

// Runs a correct kernel on memory that is wrong for it.
Bug InMemory(const char* name, const char* message, float* (*spoil)(const Gpu&)) {
  return {name, message, [=](Gpu& gpu, bool wrong) {
            if (wrong) gpu.data = spoil(gpu);
            gpu.Launch("Increment");
          }};
}

const std::vector<Bug> kBugs = {
    InKernel("Increment", "global memory is out of bounds"),
    InKernel("Vector", "misaligned access of 16 bytes"),
    InKernel("SwapInWarp", "write-read race between threads of a warp"),
    InKernel("SwapInBlock", "uninitialised read|race between threads of a block"),
    InKernel("ReadThenOverwrite", "read-write race between threads of a block"),
    InKernel("TwoBlocks", "write-write race between blocks", 2),
    InKernel("SharedUnwritten", "uninitialised read"),
    InKernel("SharedOutside", "shared memory is out of bounds"),
    InKernel("AsyncCopy", "cp.async to it is in flight"),
    InKernel("HalfShuffle", "wait for each other at different places"),
    InKernel("AtomicAndPlain", "write-write race"),
    NotModelled("Atomic", "atom.*is not modelled"),
    NotModelled("RoundDown", "add.rm.f32.*is not modelled"),
    InMemory("Unwritten", "uninitialised read", [](const Gpu&) { return Allocate(kBytes); }),
    InMemory("Freed", "after a free", [](const Gpu& gpu) { return cudaFree(gpu.data), gpu.data; }),
    InMemory("HostPointer", "is not device memory",
             [](const Gpu& gpu) { return static_cast<float*>(gpu.pinned); }),
    InMemory("OtherCard", "another's memory",
             [](const Gpu&) {
               float* data = Gpu(1).data;
               return cudaSetDevice(0), data;
             }),
    {"HostAccess", "the host touched device memory",
     [](Gpu& gpu, bool wrong) {
       *static_cast<volatile float*>(wrong ? gpu.data : gpu.pinned) = 1;
     }},
    {"MissingEvent", "race between streams",
     [](Gpu& gpu, bool wrong) {
       Gpu other;
       other.data = gpu.data;
       cudaEventRecord(gpu.event, gpu.stream);
       if (!wrong) cudaStreamWaitEvent(other.stream, gpu.event, 0);
       other.Launch("Increment");
       other.Wait();
     }},
    {"WrongCurrentDevice", "while another GPU is current",
     [](Gpu& gpu, bool wrong) {
       cudaSetDevice(wrong ? 1 : 0);
       gpu.Launch("Increment");
     }},
    {"PageableCopy", "not pinned",
     [](Gpu& gpu, bool wrong) {
       static std::array<float, 64> pageable;
       cudaMemcpyAsync(gpu.data, wrong ? pageable.data() : gpu.pinned, kBytes,
                       cudaMemcpyHostToDevice, gpu.stream);
     }},
    {"StagingReused", "while a copy from it was in flight",
     [](Gpu& gpu, bool wrong) {
       cudaMemcpyAsync(gpu.data, gpu.pinned, kBytes, cudaMemcpyHostToDevice, gpu.stream);
       if (!wrong) gpu.Wait();
       ++*static_cast<char*>(gpu.pinned);
     }},
    {"ProductMisaligned", "less aligned than",
     [](Gpu& gpu, bool wrong) { Square(gpu, gpu.data + (wrong ? 4 : 0), Allocate(kBytes)); }},
    {"ProductInPlace", "race between blocks",
     [](Gpu& gpu, bool wrong) { Square(gpu, gpu.data, wrong ? gpu.data : Allocate(kBytes)); }},
    {"ProductWithoutWorkspace", "too small",
     [](Gpu& gpu, bool wrong) { Square(gpu, gpu.data, Allocate(kBytes), wrong ? 0 : 1024); }},
    {"NcclCallInProgress", "before the last has succeeded",
     [](Gpu& /*gpu*/, bool wrong) {
       const Pair pair;
       pair.AllReduce(0);
       if (!wrong) Finish(pair.ranks[0]);
       pair.AllReduce(0);
     }},
    {"NcclEarlyEvent", "while an NCCL call on its stream is in progress",
     [](Gpu& /*gpu*/, bool wrong) {
       const Pair pair;
       pair.AllReduce(0);
       if (!wrong) Finish(pair.ranks[0]);
       cudaEventRecord(pair.gpus[0].event, pair.gpus[0].stream);
     }},
    {"NcclCountsDiffer", "different NCCL collectives",
     [](Gpu& /*gpu*/, bool wrong) {
       const Pair pair;
       for (const int rank : {0, 1})
         pair.AllReduce(rank, wrong ? 63 + rank : 64), Finish(pair.ranks[rank]);
       pair.gpus[0].Wait();
     }},
    {"NcclTwoCommunicatorsAtOnce", "may deadlock",
     [](Gpu& /*gpu*/, bool wrong) {
       setenv("NCCL_LAUNCH_ORDER_IMPLICIT", wrong ? "0" : "1", 1);
       for (const Pair& pair : std::array<Pair, 2>{Pair(), Pair()})
         pair.AllReduce(0), Finish(pair.ranks[0]);
     }},
    {"NcclAfterAbort", "was aborted",
     [](Gpu& /*gpu*/, bool wrong) {
       const Pair pair;
       ncclCommAbort(pair.ranks[wrong ? 0 : 1]);
       pair.AllReduce(0);
     }},
};

class PlantedBugDeathTest : public ::testing::TestWithParam<Bug> {};

TEST_P(PlantedBugDeathTest, IsCaught) {
  const auto run = [](bool wrong) {
    Gpu gpu;
    GetParam().run(gpu, wrong);
    std::_Exit(gpu.Wait());
  };
  EXPECT_EXIT(run(false), ::testing::ExitedWithCode(0), "");
  EXPECT_EXIT(run(true), ::testing::ExitedWithCode(kViolationExitStatus), GetParam().message);
}

INSTANTIATE_TEST_SUITE_P(All, PlantedBugDeathTest, ::testing::ValuesIn(kBugs),
                         [](const auto& entry) { return entry.param.name; });

TEST(VirtualGpu, RefusesLaunchesBeyondTheLimits) {
  const Gpu gpu;
  EXPECT_EQ(gpu.Launch("Increment", false, {1, 65536}), cudaErrorInvalidConfiguration);
  EXPECT_EQ(gpu.Launch("Increment", false, 0), cudaErrorInvalidConfiguration);
  EXPECT_EQ(gpu.Launch("Increment", false, 1, 1025), cudaErrorInvalidConfiguration);
  EXPECT_EQ(gpu.Launch("Bounded"), cudaErrorInvalidValue);
  EXPECT_EQ(gpu.Launch("Increment", false, 1, 64, 49 << 10), cudaErrorInvalidValue);
  const auto opt_in = [](int bytes) {
    return cudaFuncSetAttribute(PlantedKernel("Increment"),
                                cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  };
  EXPECT_EQ(opt_in(228 << 10), cudaErrorInvalidValue);
  EXPECT_EQ(opt_in(49 << 10), cudaSuccess);
  EXPECT_EQ(gpu.Launch("Increment", false, 1, 64, 49 << 10), cudaSuccess);
  EXPECT_EQ(Square(gpu, gpu.data, Allocate(kBytes), 1024, 3), CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_EQ(Pair(0).result, ncclInvalidUsage);
}

TEST(VirtualGpu, RunsWorkOnlyWhenTheHostWaitsAndCountsIt) {
  const Gpu gpu;
  Counters before;
  ReadVirtualGpuCounters(&before);
  auto* result = static_cast<float*>(gpu.pinned);
  *result = -1;
  gpu.Launch("Increment");
  cudaMemcpyAsync(result, gpu.data, kBytes, cudaMemcpyDeviceToHost, gpu.stream);
  EXPECT_EQ(*result, -1);
  gpu.Wait();
  EXPECT_EQ(*result, 1);
  Counters after;
  ReadVirtualGpuCounters(&after);
  EXPECT_EQ(after.launches - before.launches, 1);
  EXPECT_EQ(after.host_waits - before.host_waits, 1);
  EXPECT_EQ(after.bytes_read - before.bytes_read, kBytes);
  EXPECT_EQ(after.bytes_written - before.bytes_written, kBytes);
}

TEST(VirtualGpu, ACollectiveWithoutItsPeerHangsUntilItIsAborted) {
  const Pair pair;
  EXPECT_EQ(pair.AllReduce(0), ncclInProgress);
  Finish(pair.ranks[0]);
  for (int i = 0; i < 100; ++i) ASSERT_EQ(cudaStreamQuery(pair.gpus[0].stream), cudaErrorNotReady);
  ncclCommAbort(pair.ranks[0]);
  EXPECT_EQ(pair.gpus[0].Wait(), cudaSuccess);
}

TEST(VirtualGpu, NcclTakesMemoryAtFirstUse) {
  const Pair pair;
  cudaSetDevice(0);
  size_t free = 0;
  size_t total = 0;
  cudaMemGetInfo(&free, &total);
  float* rest = Allocate(free);
  pair.AllReduce(0);
  EXPECT_EQ(Finish(pair.ranks[0]), ncclUnhandledCudaError);
  cudaFree(rest);
}

TEST(VirtualGpu, AnAbortWaitsForAFrozenRankOnTheSameHost) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  const int rank = child == 0 ? 1 : 0;
  cudaSetDevice(rank);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t communicator = nullptr;
  ncclCommInitRankConfig(&communicator, 2, id, rank, &config);
  EXPECT_EQ(Finish(communicator), ncclSuccess);
  if (child == 0) {
    while (true) pause();
  }
  auto aborted = std::async(std::launch::async, &ncclCommAbort, communicator);
  EXPECT_EQ(aborted.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
  EXPECT_EQ(aborted.get(), ncclSuccess);
}

}  // namespace
}  // namespace halfstep::virtual_gpu
