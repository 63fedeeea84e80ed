halfstep_library(halfstep_kernels_cpu
  SOURCES amx.cc attention.cc backend.cc cross_entropy.cc digest.cc elementwise.cc embedding.cc
          fixed_point.cc matmul.cc method.cc norm.cc optimizer.cc packing.cc peak.cc rotary.cc
          short_attention.cc thread_pool.cc
  PUBLIC halfstep_kernels
  PRIVATE PkgConfig::hwy)

# Built for AVX-512, AVX2 and the compiler's baseline. The register tiles need vectors whose size
# is known when compiling, so Arm uses NEON and RISC-V the scalar code.
target_compile_definitions(halfstep_kernels_cpu PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")
target_compile_options(halfstep_kernels_cpu PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3> -fno-math-errno)
# Only the code says where to fuse. A product that is rounded in one loop and fused in the next can
# exceed its own maximum, by enough to overflow a softmax.
target_compile_options(halfstep_kernels_cpu PRIVATE -ffp-contract=off)
# Highway includes each source again for each instruction set.
set_target_properties(halfstep_kernels_cpu PROPERTIES UNITY_BUILD OFF)
