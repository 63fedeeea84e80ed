#include "kernels/cuda/stream.h"

#include <fmt/core.h>

#include <array>
#include <bit>
#include <chrono>
#include <thread>
#include <utility>

#include "kernels/backend.h"

namespace halfstep::cuda {
namespace {

constexpr size_t kSharedBytesWithoutOptIn = 48 << 10;

}  // namespace

Stream::Stream(int ordinal, int capability) : ordinal_(ordinal), capability_(capability) {
  if (Check(cudaSetDevice(ordinal), "cudaSetDevice")) {
    Check(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  }
}

Stream::~Stream() {
  if (handle_ == nullptr) return;
  Bind();
  cudaFree(scratch_);
  cudaStreamDestroy(handle_);
}

void Stream::Bind() {
  int current = -1;
  if (cudaGetDevice(&current) != cudaSuccess || current != ordinal_)
    Check(cudaSetDevice(ordinal_), "cudaSetDevice");
}

bool Stream::Check(cudaError_t result, const char* call) {
  if (result != cudaSuccess) Fail(result, fmt::format("{}: {}", call, cudaGetErrorString(result)));
  return result == cudaSuccess;
}

void Stream::Fail(cudaError_t code, std::string message) {
  // This clears an ordinary error. One that comes back afterwards belongs to the context.
  cudaGetLastError();
  const cudaError_t again = handle_ == nullptr ? cudaSuccess : cudaStreamQuery(handle_);
  if (again != cudaSuccess && again != cudaErrorNotReady && !std::exchange(poisoned_, true)) {
    failure_ = {again, fmt::format("{} ({})", cudaGetErrorString(again), cudaGetErrorName(again))};
  }
  if (ok()) failure_ = {code, std::move(message)};
}

Stream::Failure Stream::TakeFailure() { return poisoned_ ? failure_ : std::exchange(failure_, {}); }

bool Stream::ShortOfMemory(int64_t bytes) {
  size_t free = 0;
  size_t total = 0;
  return Check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo") &&
         static_cast<int64_t>(free) - bytes <
             Backend::GpuReserveBytes(static_cast<int64_t>(total)) / 4;
}

void Stream::LaunchUntyped(const void* kernel, const Grid& grid, const void* arguments) {
  // The limit includes a kernel's static memory, which is small where there is also dynamic memory.
  constexpr size_t kMaxStaticBytes = 1024;
  if (ok() && grid.shared_bytes + kMaxStaticBytes > kSharedBytesWithoutOptIn) {
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(grid.shared_bytes)),
          "cudaFuncSetAttribute");
  }
  if (!ok()) return;
  std::array<void*, 1> pointers = {const_cast<void*>(arguments)};
  Check(cudaLaunchKernel(kernel, grid.blocks, grid.threads, pointers.data(), grid.shared_bytes,
                         handle_),
        "cudaLaunchKernel");
}

float* Stream::Scratch(int64_t floats) {
  if (floats > scratch_floats_ && ok()) {
    if (scratch_ != nullptr) Await();
    Check(cudaFree(std::exchange(scratch_, nullptr)), "cudaFree");
    const auto size = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(floats)));
    scratch_floats_ = Check(cudaMalloc(&scratch_, size * sizeof(float)), "cudaMalloc") ? size : 0;
    if (scratch_floats_ == 0) scratch_ = nullptr;
  }
  return static_cast<float*>(scratch_);
}

void Stream::Await() {
  using Clock = std::chrono::steady_clock;
  // A sleep may last 100 microseconds, which only a wait this long can afford.
  const Clock::time_point patience = Clock::now() + std::chrono::milliseconds(100);
  cudaError_t state = cudaSuccess;
  while ((state = cudaStreamQuery(handle_)) == cudaErrorNotReady) {
    if (Clock::now() > patience) {
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    } else {
      std::this_thread::yield();
    }
  }
  Check(state, "cudaStreamQuery");
}

}  // namespace halfstep::cuda
