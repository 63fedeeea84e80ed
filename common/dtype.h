// Element types of tensors.
#pragma once

#include <cstdint>
#include <limits>

namespace halfstep {

enum class DType : uint8_t { kF32, kF16, kBF16, kI32, kI64 };

// Returns the bytes in one element of `dtype`.
constexpr int64_t SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kF16:
    case DType::kBF16:
      return 2;
    case DType::kF32:
    case DType::kI32:
      return 4;
    case DType::kI64:
      return 8;
  }
  return 0;
}

// Returns whether `dtype` is a floating-point type.
constexpr bool IsFloat(DType dtype) { return dtype != DType::kI32 && dtype != DType::kI64; }

// Returns the largest finite value of the floating-point type `dtype`.
constexpr float LargestOf(DType dtype) {
  if (dtype == DType::kF16) return 65504;
  return dtype == DType::kBF16 ? 0x1.fep127F : std::numeric_limits<float>::max();
}

// Returns whether `magnitude` is still finite when rounded to the floating-point type `dtype`.
constexpr bool FitsIn(DType dtype, double magnitude) {
  if (dtype == DType::kF16) return magnitude < 65520;
  return magnitude < (dtype == DType::kBF16 ? 0x1.ffp127 : 0x1.ffffffp127);
}

// FP16 rounds magnitudes up to this one to zero.
inline constexpr float kLargestFlushed = 0x1p-25F;

// Returns the name that safetensors uses for `dtype`.
constexpr const char* NameOf(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return "F32";
    case DType::kF16:
      return "F16";
    case DType::kBF16:
      return "BF16";
    case DType::kI32:
      return "I32";
    case DType::kI64:
      return "I64";
  }
  return "";
}

}  // namespace halfstep
