// The CPU kernels. Each picks the widest instruction set that the machine has, when first called.
#pragma once

#include "kernels/cpu/thread_pool.h"
#include "kernels/kernels.h"

namespace halfstep::cpu {

// Returns the size of the packed copy of a product's operand `b`, and writes it to `to` unless that
// is null.
int64_t PackOperand(const Tensor& b, bool transpose_b, std::byte* to);

// Times the innermost loop of a matrix product, on operands that stay in the first-level cache.
double MeasurePeakFlops(DType dtype, ThreadPool& pool);

void Run(const kernels::Measure& args, ThreadPool& pool);
void Run(const kernels::Matmul& args, ThreadPool& pool);
void Run(const kernels::ColumnSum& args, ThreadPool& pool);
void Run(const kernels::Gather& args, ThreadPool& pool);
void Run(const kernels::ScatterAdd& args, ThreadPool& pool);
void Run(const kernels::Norm& args, ThreadPool& pool);
void Run(const kernels::NormBackward& args, ThreadPool& pool);
void Run(const kernels::Activation& args, ThreadPool& pool);
void Run(const kernels::ActivationBackward& args, ThreadPool& pool);
void Run(const kernels::Rotary& args, ThreadPool& pool);
void Run(const kernels::DropoutAdd& args, ThreadPool& pool);
void Run(const kernels::Attention& args, ThreadPool& pool);
void Run(const kernels::AttentionBackward& args, ThreadPool& pool);
void Run(const kernels::CrossEntropy& args, ThreadPool& pool);
void Run(const kernels::Axpby& args, ThreadPool& pool);
void Run(const kernels::FixedPointAdd& args, ThreadPool& pool);
void Run(const kernels::FixedPointRead& args, ThreadPool& pool);
void Run(const kernels::Digest& args, ThreadPool& pool);
void Run(const kernels::GradientStatistics& args, ThreadPool& pool);
void Run(const kernels::OptimizerUpdate& args, ThreadPool& pool);

}  // namespace halfstep::cpu

// Defines Run for a kernel, given a function Run<Kernel> in each of Highway's per-target
// namespaces.
#define HS_DISPATCH(Kernel)                                 \
  HWY_EXPORT(Run##Kernel);                                  \
  void Run(const kernels::Kernel& args, ThreadPool& pool) { \
    HWY_DYNAMIC_DISPATCH(Run##Kernel)(args, pool);          \
  }
