#pragma once

#include <algorithm>
#include <cstddef>
#include <set>
#include <span>
#include <string>
#include <utility>

#include "common/status.h"
#include "kernels/kernels.h"

namespace halfstep {

// What a kind of device implements. Everything else goes through Device, which has checked the
// shapes before a back end sees them.
//
// Calls come from one thread and take effect in order, but may return before they have run. An
// error in one of them shows at the next Download.
class Backend {
 public:
  // The batch sizes at which matrix products run at full speed. More would only cost memory.
  struct Appetite {
    int64_t tokens_per_pass = 0;
    int64_t logits_at_once = 0;
  };
  static constexpr Appetite kCpuAppetite = {2048, 32 << 20};
  static constexpr Appetite kGpuAppetite = {32768, 512 << 20};

  // Returns an estimate of the part of a GPU's `memory_bytes` that tensors must leave for CUDA's
  // context, cuBLASLt's workspace and NCCL's buffers, with a margin.
  static constexpr int64_t GpuReserveBytes(int64_t memory_bytes) {
    return std::min(int64_t{2} << 30, memory_bytes / 4);
  }

  // The facts about a device that never change.
  struct Traits {
    std::string kind;         // "cpu" or "cuda". A job's workers are all of one kind.
    std::string description;  // For people.
    std::string identity;     // Of a GPU: the same in every process that uses it.
    Appetite appetite;
    int64_t memory_bytes = 0;  // Of a GPU.
    // True if a library computes the matrix products. A bias may then be added after a first
    // rounding, and a monitor that keeps no counts sees rounded values: an overflow reads as
    // infinity.
    bool rounds_products_early = false;
  };

  virtual ~Backend() = default;

  virtual const Traits& traits() const = 0;
  // Lets FP32 matrix products round their inputs to TF32. Refused where there is no such thing.
  virtual Status AllowTf32(bool allow) = 0;
  // Returns an error if the device is of no more use to this process.
  virtual Status Health() = 0;
  // Returns the device's peak operations a second in matrix products of `dtype`, or 0 if that is
  // not known. The first call may take a moment to measure it.
  virtual double PeakFlops(DType dtype) = 0;

  // Notes when the device gets to this point. Marks are numbered from 0, and may be set again.
  virtual void MarkTime(size_t mark) = 0;
  // Returns the time from mark `earlier` to mark `later`, or 0 if that is not known. The caller
  // must have waited for the device.
  virtual double SecondsBetween(size_t earlier, size_t later) = 0;

  // Returns the peak bytes a second of the device's memory, or 0 if that is not known.
  virtual double PeakBandwidth() { return 0; }

  // Records that some work took a far slower path than users would expect. `what` is a sentence for
  // them, which says what is slow and why. Only the first few different ones are kept.
  void NoteSlowPath(std::string what) {
    if (slow_paths_.size() < kMaxSlowPaths) slow_paths_.insert(std::move(what));
  }
  // Returns and forgets the slow paths noted since the last call.
  std::set<std::string> TakeSlowPaths() { return std::exchange(slow_paths_, {}); }

  // Names the work from here on for the vendor's profiler, if there is one. Null for none.
  virtual void Label(const char* /*phase*/) {}

  // Returns `bytes` of uninitialised memory, aligned to 256 bytes. kResourceExhausted leaves the
  // back end usable.
  virtual StatusOr<std::byte*> Allocate(int64_t bytes) = 0;
  // Frees `memory`, which Allocate returned for the same `bytes`.
  virtual void Free(std::byte* memory, int64_t bytes) = 0;

  // Copies host memory to the device. `from` may be reused as soon as the call returns.
  virtual void Upload(std::span<const std::byte> from, std::byte* to) = 0;
  // Waits for all earlier work, copies device memory to the host, and returns any error so far.
  virtual Status Download(const std::byte* from, std::span<std::byte> to) = 0;
  // Sets `bytes` of device `memory` to zero.
  virtual void Zero(std::byte* memory, int64_t bytes) = 0;

  // Returns the size of a copy of a product's operand `b` in the layout that the back end
  // multiplies from, or 0 if keeping one would gain nothing.
  virtual int64_t PackedBytes(const Tensor& /*b*/, bool /*transpose_b*/) { return 0; }
  // Writes that copy to `to`, for kernels::Matmul::packed_b.
  virtual void Pack(const Tensor& /*b*/, bool /*transpose_b*/, std::byte* /*to*/) {}

  // Each overload of Run starts the kernel that kernels.h describes for its `args`.
  virtual void Run(const kernels::Measure& args) = 0;
  virtual void Run(const kernels::Matmul& args) = 0;
  virtual void Run(const kernels::ColumnSum& args) = 0;
  virtual void Run(const kernels::Gather& args) = 0;
  virtual void Run(const kernels::ScatterAdd& args) = 0;
  virtual void Run(const kernels::Norm& args) = 0;
  virtual void Run(const kernels::NormBackward& args) = 0;
  virtual void Run(const kernels::Activation& args) = 0;
  virtual void Run(const kernels::ActivationBackward& args) = 0;
  virtual void Run(const kernels::Rotary& args) = 0;
  virtual void Run(const kernels::DropoutAdd& args) = 0;
  virtual void Run(const kernels::Attention& args) = 0;
  virtual void Run(const kernels::AttentionBackward& args) = 0;
  virtual void Run(const kernels::CrossEntropy& args) = 0;
  virtual void Run(const kernels::Axpby& args) = 0;
  virtual void Run(const kernels::FixedPointAdd& args) = 0;
  virtual void Run(const kernels::FixedPointRead& args) = 0;
  virtual void Run(const kernels::Digest& args) = 0;
  virtual void Run(const kernels::GradientStatistics& args) = 0;
  virtual void Run(const kernels::OptimizerUpdate& args) = 0;

 private:
  static constexpr size_t kMaxSlowPaths = 4;

  std::set<std::string> slow_paths_;
};

}  // namespace halfstep
