#include "kernels/cpu/method.h"

#include <array>
#include <cstdlib>

#include "kernels/cpu/amx.h"

namespace halfstep::cpu {
namespace {

// The fastest units for one kind of processor. docs/performance.md has the measurements.
struct Choice {
  Processor least;  // The row is for this vendor's processors that have at least these units.
  Unit fp16;
  Unit bf16;
  bool converts_aside = false;
};

// The first row that matches counts. Every other processor multiplies in FP32. That includes a Xeon
// that may not use AMX, since its BF16 dot products are slower than its FP32 multiply-adds.
constexpr std::array kChoices = {
    // From Sapphire Rapids on.
    Choice{{.vendor = "intel", .has_amx = true}, Unit::kAmx, Unit::kAmx},
    // From Zen 4 on. A dot product does twice the work of a multiply-add, and FP16 would need four.
    Choice{{.vendor = "amd", .has_bf16_dot = true}, Unit::kFma, Unit::kBF16Dot, true},
};

Processor Detect() {
  Processor processor;
  if (std::getenv("HALFSTEP_FMA_ONLY") != nullptr) return processor;
#ifdef __x86_64__
  if (__builtin_cpu_is("amd")) processor.vendor = "amd";
  if (__builtin_cpu_is("intel")) processor.vendor = "intel";
  processor.has_bf16_dot = __builtin_cpu_supports("avx512bf16");
  processor.has_amx = RequestAmx();
#endif
  return processor;
}

}  // namespace

const Processor& ThisProcessor() {
  static const Processor detected = Detect();
  return processor_for_test ? *processor_for_test : detected;
}

Method MethodFor(DType dtype, const Processor& processor) {
  for (const auto& [least, fp16, bf16, converts_aside] : kChoices) {
    if (least.vendor != processor.vendor || (least.has_amx && !processor.has_amx) ||
        (least.has_bf16_dot && !processor.has_bf16_dot))
      continue;
    if (dtype == DType::kF16 && fp16 != Unit::kFma) return {fp16, Format::kSplit};
    if (dtype == DType::kBF16 && bf16 != Unit::kFma) return {bf16, Format::kPairs};
    return {.converts_aside = converts_aside};
  }
  return {};
}

}  // namespace halfstep::cpu
