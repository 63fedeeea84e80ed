// How this processor multiplies matrices: with which instructions, and from what packed form.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "common/arithmetic.h"
#include "common/dtype.h"

namespace halfstep::cpu {

// The instructions that do a product's arithmetic. All of them sum in FP32.
enum class Unit : uint8_t {
  kFma,      // Vectors of FP32.
  kBF16Dot,  // AVX-512's dot products of pairs of BF16 values.
  kAmx,      // AMX's tiles of such pairs.
};

// What one 32-bit word of a packed operand holds.
enum class Format : uint8_t {
  kFloats,  // One FP32 value.
  kPairs,   // Two BF16 values that are neighbours along the depth.
  // One FP16 value, as two BF16 values that add up to it. The right operand's word is (high, low).
  // The left operand has 16 words of (high, high) and then 16 of (low, low), for 16 values.
  kSplit,
};

// One way to multiply operands of one type. A step is one row of the packed right operand.
struct Method {
  Unit unit = Unit::kFma;
  Format format = Format::kFloats;
  // Whether the core converts FP16 on other pipes than it multiplies on, and so at almost no cost.
  bool converts_aside = false;

  constexpr bool on_amx() const { return unit == Unit::kAmx; }
  // Returns the steps for `depth` values, with the zeros that the unit needs after them.
  constexpr int64_t Steps(int64_t depth) const {
    return RoundUp(format == Format::kPairs ? CeilDiv(depth, 2) : depth, on_amx() ? 16 : 1);
  }
  // Returns the words that a row of the left operand has for `depth` values.
  constexpr int64_t LeftWords(int64_t depth) const {
    return Steps(depth) * (format == Format::kSplit ? 2 : 1);
  }
};

// What CPUID says of a processor.
struct Processor {
  std::string_view vendor;  // "amd", "intel", or empty.
  bool has_bf16_dot = false;
  bool has_amx = false;  // And the kernel lets this process use it.
};

// Returns the processor that this process runs on. The first call asks the kernel for AMX. If
// $HALFSTEP_FMA_ONLY is set, the result has no units but FMA.
const Processor& ThisProcessor();

// Returns how `processor` multiplies operands of `dtype`. The answer comes from a fixed table, so
// every run on one kind of processor gives the same bits.
Method MethodFor(DType dtype, const Processor& processor = ThisProcessor());

// Makes ThisProcessor return this one. Tests supply a model of the instructions that are missing.
inline std::optional<Processor> processor_for_test;

}  // namespace halfstep::cpu
