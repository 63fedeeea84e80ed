#include "kernels/cuda/backend.h"

#include <fmt/format.h>
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <array>
#include <utility>

#include "common/text.h"
#include "kernels/cuda/module.h"

namespace halfstep::cuda {
namespace {

// At 20 bytes a token, room for the batches of any step of up to a million and a half.
constexpr size_t kStagingBytes = 32 << 20;
constexpr size_t kMostBytesPerCopy = 4 << 20;
constexpr int kOldestCapability = 75;

std::string VersionText(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

int CapabilityOf(const cudaDeviceProp& properties) {
  return 10 * properties.major + properties.minor;
}

StatusOr<int> CountDevices() {
  int count = 0;  // The call leaves it unwritten when it fails.
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaSuccess && count > 0) return count;
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0)
    return absl::UnavailableError("no NVIDIA driver is installed, or this container cannot see it");
  if (result == cudaErrorInsufficientDriver) {
    return Error(StatusCode::kUnavailable,
                 "the NVIDIA driver supports CUDA {}, but this build needs {}; update the driver",
                 VersionText(driver), VersionText(CUDART_VERSION));
  }
  if (result == cudaSuccess || result == cudaErrorNoDevice) {
    return absl::UnavailableError("the NVIDIA driver shows no GPU; check CUDA_VISIBLE_DEVICES");
  }
  return Error(StatusCode::kUnavailable, "CUDA cannot start: {}", cudaGetErrorString(result));
}

Backend::Traits TraitsOf(int ordinal, const cudaDeviceProp& properties) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  const auto uuid = std::as_bytes(std::span(properties.uuid.bytes));
  std::string identity;
  for (const std::byte byte : uuid) identity += fmt::format("{:02x}", static_cast<int>(byte));
  return {.kind = "cuda",
          .description = fmt::format("GPU {}: {}, sm_{}, {}, driver for CUDA {}", ordinal,
                                     properties.name, CapabilityOf(properties),
                                     FormatBytes(static_cast<double>(properties.totalGlobalMem)),
                                     VersionText(driver)),
          .identity = identity,
          .appetite = Backend::kGpuAppetite,
          .memory_bytes = static_cast<int64_t>(properties.totalGlobalMem)};
}

}  // namespace

StatusOr<std::unique_ptr<Backend>> CudaBackend::Open(int ordinal) {
  cudaDeviceProp properties{};
  if (const cudaError_t result = cudaGetDeviceProperties(&properties, ordinal);
      result != cudaSuccess) {
    return Error(StatusCode::kUnavailable, "cannot open GPU {}: {}", ordinal,
                 cudaGetErrorString(result));
  }
  if (CapabilityOf(properties) < kOldestCapability) {
    return Error(StatusCode::kUnavailable,
                 "GPU {} ({}) is sm_{}, and the oldest that Halfstep runs on is sm_{}", ordinal,
                 properties.name, CapabilityOf(properties), kOldestCapability);
  }
  std::unique_ptr<CudaBackend> backend(new CudaBackend(ordinal, properties));
  HS_RETURN_IF_ERROR(Annotate(backend->TakeError(), fmt::format("cannot open GPU {}", ordinal)));
  return backend;
}

CudaBackend::CudaBackend(int ordinal, const cudaDeviceProp& properties)
    : traits_(TraitsOf(ordinal, properties)),
      stream_(ordinal, CapabilityOf(properties)),
      multiplier_(stream_) {
  if (stream_.ok())
    stream_.Check(cudaHostAlloc(&staging_, kStagingBytes, cudaHostAllocDefault), "cudaHostAlloc");
}

CudaBackend::~CudaBackend() {
  if (staging_ == nullptr) return;
  stream().Await();
  for (cudaEvent_t event : marks_) cudaEventDestroy(event);
  cudaFreeHost(staging_);
}

void CudaBackend::MarkTime(size_t mark) {
  while (stream().ok() && mark >= marks_.size()) {
    cudaEvent_t event = nullptr;
    if (stream_.Check(cudaEventCreateWithFlags(&event, cudaEventDefault),
                      "cudaEventCreateWithFlags"))
      marks_.push_back(event);
  }
  if (stream_.ok())
    stream_.Check(cudaEventRecord(marks_[mark], stream_.handle()), "cudaEventRecord");
}

void CudaBackend::Label(const char* phase) {
  if (std::exchange(labelled_, phase != nullptr)) nvtxRangePop();
  if (phase != nullptr) nvtxRangePushA(phase);
}

double CudaBackend::SecondsBetween(size_t earlier, size_t later) {
  if (later >= marks_.size()) return 0;
  float milliseconds = 0;
  if (cudaEventElapsedTime(&milliseconds, marks_[earlier], marks_[later]) == cudaSuccess)
    return std::max(0.0, milliseconds / 1e3);
  cudaGetLastError();  // A mark that an earlier error kept from being set is no fault of its own.
  return 0;
}

Status CudaBackend::AllowTf32(bool allow) {
  if (allow && stream_.capability() < 80) return Invalid("{} has no TF32", traits_.description);
  multiplier_.AllowTf32(allow);
  return OkStatus();
}

double CudaBackend::PeakFlops(DType dtype) {
  // Operations of one multiprocessor in one cycle: in FP32, and on tensor cores with FP32 sums.
  // GeForce cards of sm_75, sm_86 and sm_89 have half of the latter.
  struct Rates {
    int capability;
    double fp32;
    double tensor;
  };
  constexpr std::array kRates = {Rates{75, 128, 1024}, Rates{80, 128, 2048}, Rates{86, 256, 1024},
                                 Rates{89, 256, 1024}, Rates{90, 256, 4096}};
  const auto* rates = std::ranges::find(kRates, stream_.capability(), &Rates::capability);
  int multiprocessors = 0;
  int kilohertz = 0;
  if (rates == kRates.end() ||
      cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, stream_.ordinal()) !=
          cudaSuccess ||
      cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, stream_.ordinal()) != cudaSuccess) {
    return 0;
  }
  const bool on_tensor_cores =
      dtype == DType::kF16 || (dtype == DType::kBF16 && rates->capability >= 80);
  const double halved = traits_.description.find("GeForce") == std::string::npos ? 1 : 0.5;
  double rate = on_tensor_cores ? rates->tensor * halved : rates->fp32;
  if (dtype == DType::kF32 && multiplier_.allows_tf32()) rate = rates->tensor * halved / 2;
  return rate * multiprocessors * kilohertz * 1e3;
}

Status CudaBackend::Health() { return stream_.poisoned() ? TakeError() : OkStatus(); }

Status CudaBackend::TakeError() {
  const Stream::Failure failure = stream_.TakeFailure();
  if (failure.code == cudaSuccess) return OkStatus();
  return {failure.code == cudaErrorMemoryAllocation ? StatusCode::kResourceExhausted
                                                    : StatusCode::kInternal,
          failure.message};
}

StatusOr<std::byte*> CudaBackend::Allocate(int64_t bytes) {
  stream_.Bind();
  void* memory = nullptr;
  const cudaError_t result = cudaMalloc(&memory, bytes);
  if (result == cudaSuccess) return static_cast<std::byte*>(memory);
  if (result != cudaErrorMemoryAllocation) {
    stream_.Check(result, "cudaMalloc");
    return TakeError();
  }
  cudaGetLastError();  // It has been dealt with.
  size_t free = 0;
  size_t total = 0;
  cudaMemGetInfo(&free, &total);
  return Error(StatusCode::kResourceExhausted, "the GPU is out of memory, with {} of {} free",
               FormatBytes(static_cast<double>(free)), FormatBytes(static_cast<double>(total)));
}

void CudaBackend::Free(std::byte* memory, int64_t /*bytes*/) {
  stream_.Bind();
  Await();
  stream_.Check(cudaFree(memory), "cudaFree");
}

void CudaBackend::Await() {
  stream_.Await();
  staging_used_ = 0;
}

std::byte* CudaBackend::TakeStaging(size_t bytes) {
  if (staging_used_ + bytes > kStagingBytes) Await();
  std::byte* taken = static_cast<std::byte*>(staging_) + staging_used_;
  staging_used_ += RoundUp(static_cast<int64_t>(bytes), 256);
  return taken;
}

void CudaBackend::Upload(std::span<const std::byte> from, std::byte* to) {
  for (size_t done = 0; done < from.size() && stream().ok(); done += kMostBytesPerCopy) {
    const std::span part = from.subspan(done, std::min(kMostBytesPerCopy, from.size() - done));
    std::byte* pinned = TakeStaging(part.size());
    std::ranges::copy(part, pinned);
    stream_.Check(
        cudaMemcpyAsync(to + done, pinned, part.size(), cudaMemcpyHostToDevice, stream_.handle()),
        "cudaMemcpyAsync");
  }
}

Status CudaBackend::Download(const std::byte* from, std::span<std::byte> to) {
  for (size_t done = 0; done < to.size() && stream().ok(); done += kMostBytesPerCopy) {
    const std::span part = to.subspan(done, std::min(kMostBytesPerCopy, to.size() - done));
    std::byte* pinned = TakeStaging(part.size());
    stream_.Check(
        cudaMemcpyAsync(pinned, from + done, part.size(), cudaMemcpyDeviceToHost, stream_.handle()),
        "cudaMemcpyAsync");
    Await();
    std::copy_n(pinned, part.size(), part.begin());
  }
  if (!stream_.ok()) Await();
  return TakeError();
}

void CudaBackend::Zero(std::byte* memory, int64_t bytes) {
  if (stream().ok())
    stream_.Check(cudaMemsetAsync(memory, 0, bytes, stream_.handle()), "cudaMemsetAsync");
}

}  // namespace halfstep::cuda

const halfstep::cuda::Module kHalfstepCuda = {&halfstep::cuda::CountDevices,
                                              &halfstep::cuda::CudaBackend::Open};
