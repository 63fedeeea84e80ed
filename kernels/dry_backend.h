#pragma once

#include <algorithm>
#include <utility>

#include "kernels/backend.h"

namespace halfstep {

// Hands out addresses with no memory behind them, and computes nothing: all that it downloads is
// zeros. Real code runs on it to show what it would allocate.
class DryBackend final : public Backend {
 public:
  explicit DryBackend(const Appetite& appetite) : traits_{.kind = "dry", .appetite = appetite} {}

  // Returns the most bytes that were allocated at once.
  int64_t peak_bytes() const { return peak_bytes_; }

  const Traits& traits() const override { return traits_; }
  Status AllowTf32(bool /*allow*/) override { return OkStatus(); }
  Status Health() override { return OkStatus(); }
  double PeakFlops(DType /*dtype*/) override { return 0; }
  void MarkTime(size_t /*mark*/) override {}
  double SecondsBetween(size_t /*earlier*/, size_t /*later*/) override { return 0; }

  StatusOr<std::byte*> Allocate(int64_t bytes) override {
    peak_bytes_ = std::max(peak_bytes_, bytes_ += bytes);
    const uintptr_t address = std::exchange(next_address_, next_address_ + bytes);
    return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
  }
  void Free(std::byte* /*memory*/, int64_t bytes) override { bytes_ -= bytes; }
  void Upload(std::span<const std::byte> /*from*/, std::byte* /*to*/) override {}
  Status Download(const std::byte* /*from*/, std::span<std::byte> to) override {
    std::ranges::fill(to, std::byte{0});
    return OkStatus();
  }
  void Zero(std::byte* /*memory*/, int64_t /*bytes*/) override {}

  void Run(const kernels::Measure& /*args*/) override {}
  void Run(const kernels::Matmul& /*args*/) override {}
  void Run(const kernels::ColumnSum& /*args*/) override {}
  void Run(const kernels::Gather& /*args*/) override {}
  void Run(const kernels::ScatterAdd& /*args*/) override {}
  void Run(const kernels::Norm& /*args*/) override {}
  void Run(const kernels::NormBackward& /*args*/) override {}
  void Run(const kernels::Activation& /*args*/) override {}
  void Run(const kernels::ActivationBackward& /*args*/) override {}
  void Run(const kernels::Rotary& /*args*/) override {}
  void Run(const kernels::DropoutAdd& /*args*/) override {}
  void Run(const kernels::Attention& /*args*/) override {}
  void Run(const kernels::AttentionBackward& /*args*/) override {}
  void Run(const kernels::CrossEntropy& /*args*/) override {}
  void Run(const kernels::Axpby& /*args*/) override {}
  void Run(const kernels::FixedPointAdd& /*args*/) override {}
  void Run(const kernels::FixedPointRead& /*args*/) override {}
  void Run(const kernels::Digest& /*args*/) override {}
  void Run(const kernels::GradientStatistics& /*args*/) override {}
  void Run(const kernels::OptimizerUpdate& /*args*/) override {}

 private:
  const Traits traits_;
  uintptr_t next_address_ = 1 << 20;
  int64_t bytes_ = 0;
  int64_t peak_bytes_ = 0;
};

}  // namespace halfstep
