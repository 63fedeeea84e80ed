// The CPU kernels. Each picks the widest instruction set that the machine has, when first called.
#pragma once

#include "kernels/cpu/thread_pool.h"
#include "kernels/kernels.h"

namespace halfstep::cpu {

// Whether the processor multiplies pairs of BF16 values, which doubles the rate of their products.
inline bool HasBF16Products() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// Makes instruction sets below AVX-512 pack such pairs too.
inline bool pair_bf16_for_test = false;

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
