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
  // Enough for matrix products to run at full speed. More would only cost memory.
  struct Appetite {
    int64_t tokens_per_pass = 0;
    int64_t logits_at_once = 0;
  };
  static constexpr Appetite kCpuAppetite = {2048, 32 << 20};
  static constexpr Appetite kGpuAppetite = {8192, 512 << 20};

  // The part of a GPU's memory that tensors never take. It is for CUDA's context, cuBLASLt's
  // workspace and NCCL's buffers, with a margin. An estimate.
  static constexpr int64_t GpuReserveBytes(int64_t memory_bytes) {
    return std::min(int64_t{2} << 30, memory_bytes / 4);
  }

  struct Traits {
    std::string kind;         // "cpu" or "cuda". A job's workers are all of one kind.
    std::string description;  // For people.
    std::string identity;     // Of a GPU: the same in every process that uses it.
    Appetite appetite;
    int64_t memory_bytes = 0;  // Of a GPU.
    // A library computes its matrix products. So a bias may be added after a first rounding, and a
    // gauge that keeps no counts sees rounded values: an overflow reads as infinity.
    bool rounds_products_early = false;
  };

  virtual ~Backend() = default;

  virtual const Traits& traits() const = 0;
  // Lets FP32 matrix products round their inputs to TF32. Refused where there is no such thing.
  virtual Status AllowTf32(bool allow) = 0;
  // An error if the device is of no more use to this process.
  virtual Status Health() = 0;
  // The most operations a second that it can do in matrix products of this type, or 0 if that is
  // not known. The first call may take a moment to measure it.
  virtual double PeakFlops(DType dtype) = 0;

  // Notes when the device gets to this point. Marks are numbered from 0, and may be set again.
  virtual void MarkTime(size_t mark) = 0;
  // Once the device has been waited for; 0 if it cannot tell.
  virtual double SecondsBetween(size_t earlier, size_t later) = 0;

  // The most bytes a second that its memory can move, or 0 if that is not known.
  virtual double PeakBandwidth() { return 0; }

  // Work that takes a far slower path than users would expect is never silent. `what` is a sentence
  // for them, which says what is slow and why. Only the first few different ones are kept.
  void NoteSlowPath(std::string what) {
    if (slow_paths_.size() < kMaxSlowPaths) slow_paths_.insert(std::move(what));
  }
  // Those that were noted since the last call.
  std::set<std::string> TakeSlowPaths() { return std::exchange(slow_paths_, {}); }

  // Names the work from here on for the vendor's profiler, if there is one. Null for none.
  virtual void Label(const char* /*phase*/) {}

  // Uninitialised and aligned to 256 bytes. kResourceExhausted leaves the back end usable.
  virtual StatusOr<std::byte*> Allocate(int64_t bytes) = 0;
  virtual void Free(std::byte* memory, int64_t bytes) = 0;

  // `from` may be reused as soon as this returns.
  virtual void Upload(std::span<const std::byte> from, std::byte* to) = 0;
  // Waits for all earlier work.
  virtual Status Download(const std::byte* from, std::span<std::byte> to) = 0;
  virtual void Zero(std::byte* memory, int64_t bytes) = 0;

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
