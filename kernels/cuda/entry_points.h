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
void Run(const kernels::Attention& args, Stream& stream);
void Run(const kernels::AttentionBackward& args, Stream& stream);
void Run(const kernels::CrossEntropy& args, Stream& stream);
void Run(const kernels::Axpby& args, Stream& stream);
void Run(const kernels::FixedPointAdd& args, Stream& stream);
void Run(const kernels::FixedPointRead& args, Stream& stream);
void Run(const kernels::Digest& args, Stream& stream);
void Run(const kernels::GradientStatistics& args, Stream& stream);
void Run(const kernels::OptimizerUpdate& args, Stream& stream);

// For a product that cuBLASLt has no algorithm for. It takes any shape, slowly.
void RunPlainly(const kernels::Matmul& args, Stream& stream);

// On tensor cores. These return false, and do nothing, if the card, the type, the head size or the
// alignment does not allow it. `expected` has room for a float for each query and head.
bool RunFlash(const kernels::Attention& args, Stream& stream);
bool RunFlash(const kernels::AttentionBackward& args, float* expected, Stream& stream);

}  // namespace halfstep::cuda
