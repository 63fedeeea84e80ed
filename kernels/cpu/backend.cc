#include "kernels/cpu/backend.h"

#include <hwy/targets.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>

#include "common/host.h"
#include "common/text.h"
#include "kernels/cpu/entry_points.h"
#include "kernels/cpu/method.h"

namespace halfstep::cpu {
namespace {

constexpr int64_t kPageBytes = 4096;
// Smaller blocks come from malloc. Larger ones are mapped, so that freeing them gives the memory
// back to the system.
constexpr int64_t kLargeBytes = 256 << 10;
// Left free for the rest of the process.
constexpr int64_t kReserveBytes = 64 << 20;

const char* InstructionSet() {
  const int64_t targets = hwy::SupportedTargets();
  const Unit unit = MethodFor(DType::kBF16).unit;
  if (unit == Unit::kAmx) return "AMX";
  if ((targets & HWY_AVX3) != 0) return unit == Unit::kBF16Dot ? "AVX-512 with BF16" : "AVX-512";
  return (targets & HWY_AVX2) != 0 ? "AVX2" : "portable code";
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads)
      : pool_(threads),
        traits_{.kind = "cpu",
                .description = fmt::format("{}, {}", InstructionSet(), Count(threads, "thread")),
                .appetite = kCpuAppetite} {}

  const Traits& traits() const override { return traits_; }
  Status AllowTf32(bool allow) override {
    return allow ? Invalid("a CPU has no TF32") : OkStatus();
  }
  Status Health() override { return OkStatus(); }
  double PeakFlops(DType dtype) override {
    if (!peaks_.contains(dtype)) peaks_[dtype] = MeasurePeakFlops(dtype, pool_);
    return peaks_[dtype];
  }

  void MarkTime(size_t mark) override {
    if (mark >= marks_.size()) marks_.resize(mark + 1);
    marks_[mark] = std::chrono::steady_clock::now();
  }
  double SecondsBetween(size_t earlier, size_t later) override {
    return std::chrono::duration<double>(marks_.at(later) - marks_.at(earlier)).count();
  }

  StatusOr<std::byte*> Allocate(int64_t bytes) override {
    if (bytes < kLargeBytes) {
      void* memory = std::aligned_alloc(256, RoundUp(bytes, 256));
      if (memory == nullptr) return absl::ResourceExhaustedError("out of memory");
      return static_cast<std::byte*>(memory);
    }
    // Linux grants more than it has and kills the process that touches it. So ask first, and touch
    // the pages now, which keeps the next answer true.
    if (const int64_t available = AvailableMemoryBytes() - kReserveBytes; bytes > available) {
      return Error(StatusCode::kResourceExhausted, "out of memory, with {} free",
                   FormatBytes(static_cast<double>(std::max<int64_t>(available, 0))));
    }
    void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return absl::ResourceExhaustedError("out of memory");
    madvise(mapped, bytes, MADV_HUGEPAGE);
    auto* memory = static_cast<std::byte*>(mapped);
    for (int64_t offset = 0; offset < bytes; offset += kPageBytes) memory[offset] = std::byte{0};
    return memory;
  }

  void Free(std::byte* memory, int64_t bytes) override {
    if (bytes < kLargeBytes) {
      std::free(memory);
    } else {
      munmap(memory, bytes);
    }
  }

  void Upload(std::span<const std::byte> from, std::byte* to) override {
    std::ranges::copy(from, to);
  }
  Status Download(const std::byte* from, std::span<std::byte> to) override {
    std::copy_n(from, to.size(), to.begin());
    return OkStatus();
  }
  void Zero(std::byte* memory, int64_t bytes) override { std::memset(memory, 0, bytes); }

  int64_t PackedBytes(const Tensor& b, bool transpose_b) override {
    // Beside FP32 multiply-adds packing takes little time, and the copies would be twice as large.
    if (MethodFor(b.dtype).unit == Unit::kFma) return 0;
    return PackOperand(b, transpose_b, nullptr);
  }
  void Pack(const Tensor& b, bool transpose_b, std::byte* to) override {
    PackOperand(b, transpose_b, to);
  }

  void Run(const kernels::Measure& args) override { cpu::Run(args, pool_); }
  void Run(const kernels::Matmul& args) override { cpu::Run(args, pool_); }
  void Run(const kernels::ColumnSum& args) override { cpu::Run(args, pool_); }
  void Run(const kernels::Gather& args) override { cpu::Run(args, pool_); }
  void Run(const kernels::ScatterAdd& args) override { cpu::Run(args, pool_); }
  void Run(const kernels::Norm& args) override { cpu::Run(args, pool_); }
  void Run(const kernels::NormBackward& args) override { cpu::Run(args, pool_); }
  void Run(const kernels::Activation& args) override { cpu::Run(args, pool_); }
  void Run(const kernels::ActivationBackward& args) override { cpu::Run(args, pool_); }
  void Run(const kernels::Rotary& args) override { cpu::Run(args, pool_); }
  void Run(const kernels::DropoutAdd& args) override { cpu::Run(args, pool_); }
  void Run(const kernels::Attention& args) override { cpu::Run(args, pool_); }
  void Run(const kernels::AttentionBackward& args) override { cpu::Run(args, pool_); }
  void Run(const kernels::CrossEntropy& args) override { cpu::Run(args, pool_); }
  void Run(const kernels::Axpby& args) override { cpu::Run(args, pool_); }
  void Run(const kernels::FixedPointAdd& args) override { cpu::Run(args, pool_); }
  void Run(const kernels::FixedPointRead& args) override { cpu::Run(args, pool_); }
  void Run(const kernels::Digest& args) override { cpu::Run(args, pool_); }
  void Run(const kernels::GradientStatistics& args) override { cpu::Run(args, pool_); }
  void Run(const kernels::OptimizerUpdate& args) override { cpu::Run(args, pool_); }

 private:
  ThreadPool pool_;
  const Traits traits_;
  std::map<DType, double> peaks_;
  std::vector<std::chrono::steady_clock::time_point> marks_;
};

}  // namespace

std::unique_ptr<Backend> MakeBackend(int threads) {
  return std::make_unique<CpuBackend>(threads > 0 ? threads : UsableCores());
}

}  // namespace halfstep::cpu
