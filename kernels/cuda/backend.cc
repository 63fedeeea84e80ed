#include "kernels/cuda/backend.h"

#include <fmt/format.h>
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "kernels/cuda/module.h"

namespace halfstep::cuda {
namespace {

// At 20 bytes a token, room for the batches of any step of up to a million and a half.
constexpr size_t kStagingBytes = 32 << 20;
constexpr size_t kMaxBytesPerCopy = 4 << 20;
constexpr int64_t kMaxUnroundedElements = 8 << 20;  // At a time, in scratch memory.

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
    return absl::NotFoundError("no NVIDIA driver is installed, or this container cannot see it");
  if (result == cudaErrorInsufficientDriver) {
    return Error(StatusCode::kUnavailable,
                 "the NVIDIA driver supports CUDA {}, but this build needs {}; update the driver",
                 VersionText(driver), VersionText(CUDART_VERSION));
  }
  if (result == cudaSuccess || result == cudaErrorNoDevice) {
    return absl::NotFoundError("the NVIDIA driver shows no GPU; check CUDA_VISIBLE_DEVICES");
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
          .memory_bytes = static_cast<int64_t>(properties.totalGlobalMem),
          .rounds_products_early = true};
}

}  // namespace

StatusOr<std::unique_ptr<Backend>> CudaBackend::Open(int ordinal) {
  cudaDeviceProp properties{};
  if (const cudaError_t result = cudaGetDeviceProperties(&properties, ordinal);
      result != cudaSuccess) {
    return Error(StatusCode::kUnavailable, "cannot open GPU {}: {}", ordinal,
                 cudaGetErrorString(result));
  }
  if (CapabilityOf(properties) < kMinCapability) {
    return Error(StatusCode::kUnavailable,
                 "GPU {} ({}) is sm_{}, and the oldest that Halfstep runs on is sm_{}", ordinal,
                 properties.name, CapabilityOf(properties), kMinCapability);
  }
  std::unique_ptr<CudaBackend> backend(new CudaBackend(ordinal, properties));
  HS_RETURN_IF_ERROR(Annotate(backend->TakeError(), fmt::format("cannot open GPU {}", ordinal)));
  return backend;
}

CudaBackend::CudaBackend(int ordinal, const cudaDeviceProp& properties)
    : traits_(TraitsOf(ordinal, properties)),
      card_name_(properties.name),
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

int CudaBackend::Attribute(cudaDeviceAttr attribute) const {
  int value = 0;
  return cudaDeviceGetAttribute(&value, attribute, stream_.ordinal()) == cudaSuccess ? value : 0;
}

double CudaBackend::PeakFlops(DType dtype) {
  const Card card{stream_.capability(), card_name_, Attribute(cudaDevAttrMultiProcessorCount),
                  1e3 * Attribute(cudaDevAttrClockRate)};
  return PeakFlopsOf(card, dtype, multiplier_.allows_tf32());
}

// The clock is in kilohertz and the bus in bits, and data moves twice in a cycle.
double CudaBackend::PeakBandwidth() {
  return 2e3 * Attribute(cudaDevAttrMemoryClockRate) * Attribute(cudaDevAttrGlobalMemoryBusWidth) /
         8;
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
  const int64_t usable = traits_.memory_bytes - GpuReserveBytes(traits_.memory_bytes);
  if (bytes > usable - allocated_bytes_) {
    return Error(StatusCode::kResourceExhausted,
                 "the GPU is out of memory: tensors may take {} of its {}",
                 FormatBytes(static_cast<double>(usable)),
                 FormatBytes(static_cast<double>(traits_.memory_bytes)));
  }
  void* memory = nullptr;
  const cudaError_t result =
      stream_.ShortOfMemory(bytes) ? cudaErrorMemoryAllocation : cudaMalloc(&memory, bytes);
  if (result == cudaSuccess) {
    allocated_bytes_ += bytes;
    return static_cast<std::byte*>(memory);
  }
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

void CudaBackend::Free(std::byte* memory, int64_t bytes) {
  allocated_bytes_ -= bytes;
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
  for (size_t done = 0; done < from.size() && stream().ok(); done += kMaxBytesPerCopy) {
    const std::span part = from.subspan(done, std::min(kMaxBytesPerCopy, from.size() - done));
    std::byte* pinned = TakeStaging(part.size());
    std::ranges::copy(part, pinned);
    stream_.Check(
        cudaMemcpyAsync(to + done, pinned, part.size(), cudaMemcpyHostToDevice, stream_.handle()),
        "cudaMemcpyAsync");
  }
}

Status CudaBackend::Download(const std::byte* from, std::span<std::byte> to) {
  for (size_t done = 0; done < to.size() && stream().ok(); done += kMaxBytesPerCopy) {
    const std::span part = to.subspan(done, std::min(kMaxBytesPerCopy, to.size() - done));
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
  // Also after running out of memory, since the zeros may be this rank's part in a collective.
  if (!stream().poisoned())
    stream_.Check(cudaMemsetAsync(memory, 0, bytes, stream_.handle()), "cudaMemsetAsync");
}

void CudaBackend::Run(const kernels::Matmul& args) {
  stream_.Bind();
  // First, since the product may overwrite its addend.
  if (args.monitor && args.monitor.counts) MonitorUnrounded(args);
  Multiply(args);
  if (args.monitor && !args.monitor.counts) Run(kernels::Measure{args.out, args.monitor});
}

void CudaBackend::Multiply(const kernels::Matmul& args) {
  if (multiplier_.TryRun(args)) return;
  NoteSlowPath(
      fmt::format("cuBLASLt has no algorithm for a {} matrix product with {} columns on {}, so a "
                  "kernel that is far slower does it",
                  NameOf(args.a.dtype), args.out.columns, card_name_));
  RunPlainly(args, stream_);
}

void CudaBackend::MonitorUnrounded(const kernels::Matmul& args) {
  const int64_t columns = args.out.columns;
  const int64_t stride = RoundUp(columns, 8);
  const int64_t rows_at_once =
      std::min(args.out.rows, RoundUp(CeilDiv(kMaxUnroundedElements, stride), 64));
  auto* scratch = reinterpret_cast<std::byte*>(stream_.Scratch(2 * rows_at_once * stride));
  for (int64_t first = 0; first < args.out.rows && stream_.ok(); first += rows_at_once) {
    const Range rows{first, std::min(args.out.rows, first + rows_at_once)};
    const Tensor sums{scratch, DType::kF32, rows.size(), columns, stride};
    const Tensor discarded{sums.At(rows_at_once), args.out.dtype, rows.size(), columns, stride};
    Multiply({.a = args.transpose_a ? args.a.Columns(rows) : args.a.Rows(rows),
              .b = args.b,
              .transpose_a = args.transpose_a,
              .transpose_b = args.transpose_b,
              .out = sums});
    if (args.bias) {
      const Tensor in_every_row{args.bias.data, args.bias.dtype, rows.size(), columns, 0};
      Run(kernels::Axpby{.x = sums, .y = in_every_row, .out = sums});
    }
    Run(kernels::Axpby{
        .x = sums, .y = args.addend.Rows(rows), .out = discarded, .monitor = args.monitor});
  }
}

void CudaBackend::NotePath(const kernels::Attention& args, AttentionPath path) {
  const DType dtype = args.query.dtype;
  if (path == AttentionPath::kPlain) {
    NoteSlowPath(
        fmt::format("attention heads of {} are wider than {}, so a kernel that is far slower than "
                    "flash attention computes them",
                    args.head_size(), kMaxFlashHeadSize));
  } else if (path == AttentionPath::kFloatTiles && dtype != DType::kF32) {
    NoteSlowPath(fmt::format(
        "attention runs without tensor cores, and several times slower, because {}",
        dtype == DType::kBF16 && stream_.capability() < 80
            ? card_name_ + " has none for BF16; precision.recipe fp16 uses them"
            : fmt::format("they need heads that are aligned to 8 elements, and these have {}",
                          args.head_size())));
  }
}

// A replica that has missed an update differs from the others, so it must not be used again.
void CudaBackend::Run(const kernels::OptimizerUpdate& args) {
  cuda::Run(args, stream());
  stream_.PoisonIfFailed();
}

}  // namespace halfstep::cuda

const halfstep::cuda::Module kHalfstepCuda = {&halfstep::cuda::CountDevices,
                                              &halfstep::cuda::CudaBackend::Open};
