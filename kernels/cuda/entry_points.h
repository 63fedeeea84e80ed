// The CUDA kernels. Each only puts work on the stream.
#pragma once

#include "kernels/cuda/stream.h"
#include "kernels/kernels.h"

namespace halfstep::cuda {

void Run(const kernels::Measure& args, Stream& stream);
void Run(const kernels::ColumnSum& args, Stream& stream);
void Run(const kernels::Gather& args, Stream& stream);
void Run(const kernels::ScatterAdd& args, Stream& stream);
void Run(const kernels::Norm& args, Stream& stream);
void Run(const kernels::NormBackward& args, Stream& stream);
void Run(const kernels::Activation& args, Stream& stream);
void Run(const kernels::ActivationBackward& args, Stream& stream);
void Run(const kernels::Rotary& args, Stream& stream);
void Run(const kernels::DropoutAdd& args, Stream& stream);
void Run(const kernels::CrossEntropy& args, Stream& stream);
void Run(const kernels::Axpby& args, Stream& stream);
void Run(const kernels::FixedPointAdd& args, Stream& stream);
void Run(const kernels::FixedPointRead& args, Stream& stream);
void Run(const kernels::Digest& args, Stream& stream);
void Run(const kernels::GradientStatistics& args, Stream& stream);
void Run(const kernels::OptimizerUpdate& args, Stream& stream);

// The widest head that the flash attention kernels take.
inline constexpr int kMaxFlashHeadSize = 256;

// How attention ran, from the fastest way to the slowest.
enum class AttentionPath : uint8_t {
  kTensorCores,  // FP16, or BF16 from sm_80 on, in aligned heads whose size is a multiple of 8.
  kFloatTiles,   // FP32, and the rest of the heads up to kMaxFlashHeadSize.
  kPlain,
};

// Launches attention's forward pass by the fastest path that fits `args`, and returns that path.
AttentionPath Run(const kernels::Attention& args, Stream& stream);
// Launches attention's backward pass by the fastest path that fits `args`, and returns that path.
AttentionPath Run(const kernels::AttentionBackward& args, Stream& stream);

// Launches a slow matrix product that takes any shape.
void RunPlainly(const kernels::Matmul& args, Stream& stream);
// Launches a slow attention kernel that takes any head size.
void RunPlainly(const kernels::Attention& args, Stream& stream);
// Launches the slow backward pass. `expected` has room for a float for each query and head.
void RunPlainly(const kernels::AttentionBackward& args, float* expected, Stream& stream);

}  // namespace halfstep::cuda
