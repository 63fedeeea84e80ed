#pragma once

#include <string>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cuda/architectures.h"
#include "kernels/cuda/entry_points.h"
#include "kernels/cuda/matmul.h"

namespace halfstep::cuda {

// The CUDA back end. All of its work goes on one stream, and only Download waits for it.
class CudaBackend final : public Backend {
 public:
  // Opens the GPU that CUDA numbers `ordinal`.
  static StatusOr<std::unique_ptr<Backend>> Open(int ordinal);
  ~CudaBackend() override;

  // Makes this GPU the calling thread's current one, and returns its stream.
  Stream& stream() {
    stream_.Bind();
    return stream_;
  }

  // Returns the first error on the stream since the last call.
  Status TakeError();

  const Traits& traits() const override { return traits_; }
  Status AllowTf32(bool allow) override;
  Status Health() override;
  double PeakFlops(DType dtype) override;
  double PeakBandwidth() override;
  void MarkTime(size_t mark) override;
  double SecondsBetween(size_t earlier, size_t later) override;
  void Label(const char* phase) override;

  StatusOr<std::byte*> Allocate(int64_t bytes) override;
  void Free(std::byte* memory, int64_t bytes) override;
  void Upload(std::span<const std::byte> from, std::byte* to) override;
  Status Download(const std::byte* from, std::span<std::byte> to) override;
  void Zero(std::byte* memory, int64_t bytes) override;

  void Run(const kernels::Measure& args) override { cuda::Run(args, stream()); }
  void Run(const kernels::Matmul& args) override;
  void Run(const kernels::ColumnSum& args) override { cuda::Run(args, stream()); }
  void Run(const kernels::Gather& args) override { cuda::Run(args, stream()); }
  void Run(const kernels::ScatterAdd& args) override { cuda::Run(args, stream()); }
  void Run(const kernels::Norm& args) override { cuda::Run(args, stream()); }
  void Run(const kernels::NormBackward& args) override { cuda::Run(args, stream()); }
  void Run(const kernels::Activation& args) override { cuda::Run(args, stream()); }
  void Run(const kernels::ActivationBackward& args) override { cuda::Run(args, stream()); }
  void Run(const kernels::Rotary& args) override { cuda::Run(args, stream()); }
  void Run(const kernels::DropoutAdd& args) override { cuda::Run(args, stream()); }
  void Run(const kernels::Attention& args) override { NotePath(args, cuda::Run(args, stream())); }
  void Run(const kernels::AttentionBackward& args) override {
    NotePath(args.forward, cuda::Run(args, stream()));
  }
  void Run(const kernels::CrossEntropy& args) override { cuda::Run(args, stream()); }
  void Run(const kernels::Axpby& args) override { cuda::Run(args, stream()); }
  void Run(const kernels::FixedPointAdd& args) override { cuda::Run(args, stream()); }
  void Run(const kernels::FixedPointRead& args) override { cuda::Run(args, stream()); }
  void Run(const kernels::Digest& args) override { cuda::Run(args, stream()); }
  void Run(const kernels::GradientStatistics& args) override { cuda::Run(args, stream()); }
  void Run(const kernels::OptimizerUpdate& args) override;

 private:
  CudaBackend(int ordinal, const cudaDeviceProp& properties);

  // Pinned memory that no copy is using, of at most kStagingBytes. A copy from pageable memory
  // might wait for the stream.
  std::byte* TakeStaging(size_t bytes);
  void Await();
  // 0 if CUDA cannot tell.
  int Attribute(cudaDeviceAttr attribute) const;
  void NotePath(const kernels::Attention& args, AttentionPath path);
  void Multiply(const kernels::Matmul& args);
  // Shows the product's monitor the values before they are rounded. Leaves `out` alone.
  void MonitorUnrounded(const kernels::Matmul& args);

  Traits traits_;
  const std::string card_name_;
  Stream stream_;
  Multiplier multiplier_;
  std::vector<cudaEvent_t> marks_;
  int64_t allocated_bytes_ = 0;
  bool labelled_ = false;
  void* staging_ = nullptr;
  size_t staging_used_ = 0;  // Since the stream was last idle.
};

}  // namespace halfstep::cuda
