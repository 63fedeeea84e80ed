// Scalar conversions between FP32 and the bits of FP16 and BF16. They round to nearest, ties to
// even, and keep subnormals, infinities and NaNs, as GPUs do.
#pragma once

#include <bit>
#include <cstdint>

namespace halfstep {

// Returns the exact value of the FP16 number `bits`.
constexpr float FloatFromF16(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t magnitude = bits & 0x7fffU;
  if (magnitude >= 0x7c00U) return std::bit_cast<float>(sign | 0x7f800000U | (magnitude << 13));
  if (magnitude >= 0x0400U) return std::bit_cast<float>(sign | ((magnitude << 13) + (112U << 23)));
  const float subnormal = static_cast<float>(magnitude) * 0x1p-24F;
  return sign != 0 ? -subnormal : subnormal;
}

// Returns the bits of the FP16 number nearest to `value`.
constexpr uint16_t F16FromFloat(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = (bits >> 16) & 0x8000U;
  const uint32_t magnitude = bits & 0x7fffffffU;
  if (magnitude > 0x7f800000U) return sign | 0x7e00U;
  if (magnitude >= std::bit_cast<uint32_t>(65520.0F)) return sign | 0x7c00U;
  if (magnitude < std::bit_cast<uint32_t>(0x1p-14F)) {
    // Floats near 0.5 are 2^-24 apart, as FP16's subnormals are, so the addition does the rounding.
    const float sum = std::bit_cast<float>(magnitude) + 0.5F;
    return sign | (std::bit_cast<uint32_t>(sum) - std::bit_cast<uint32_t>(0.5F));
  }
  const uint32_t rounded = magnitude + 0xfffU + ((magnitude >> 13) & 1U);
  return sign | ((rounded - (112U << 23)) >> 13);
}

// Returns the exact value of the BF16 number `bits`.
constexpr float FloatFromBF16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Returns the bits of the BF16 number nearest to `value`.
constexpr uint16_t BF16FromFloat(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return 0x7fc0U;
  return (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
}

}  // namespace halfstep
