// A precision recipe is a row of data types. Code reads the row and never branches on the name.
#pragma once

#include <array>
#include <string_view>

#include "common/dtype.h"

namespace halfstep {

// Moments are FP32 under every recipe, and so is the arithmetic within a kernel.
struct Recipe {
  std::string_view name;
  DType masters;      // The weights that are updated, and their gradients.
  DType activations;  // What matrix products read, weights included, and the gradients of that.
  DType stream;       // The residual stream, and the weights of embeddings and norms.

  // Returns whether the recipe needs loss scaling. FP16 is the one type whose range is too narrow
  // for unscaled gradients.
  constexpr bool scales_loss() const { return activations == DType::kF16; }
  // Returns whether a step in FP32 is both possible and different from the recipe's own.
  constexpr bool can_fall_back() const { return masters == DType::kF32 && activations != masters; }
};

inline constexpr Recipe kFp32Recipe = {"fp32", DType::kF32, DType::kF32, DType::kF32};

// The values of precision.recipe. The first is the default.
inline constexpr std::array kRecipes = {
    Recipe{"fp16", DType::kF32, DType::kF16, DType::kF16},
    Recipe{"fp16_autocast", DType::kF32, DType::kF16, DType::kF32},
    Recipe{"fp16_lean", DType::kF16, DType::kF16, DType::kF16},
    Recipe{"bf16", DType::kF32, DType::kBF16, DType::kBF16},
    kFp32Recipe,
};

// One value of precision.reduce: the type in which gradients are all-reduced.
struct WireFormat {
  std::string_view name;
  DType dtype;
};

inline constexpr std::array kWireFormats = {
    WireFormat{"fp32", DType::kF32}, WireFormat{"fp16", DType::kF16},
    WireFormat{"bf16", DType::kBF16}, WireFormat{"exact", DType::kI64}};

// Returns the row of `table` that is called `name`, or null.
template <typename Row, size_t kSize>
constexpr const Row* FindRow(const std::array<Row, kSize>& table, std::string_view name) {
  for (const Row& row : table) {
    if (row.name == name) return &row;
  }
  return nullptr;
}

// Returns the recipe that is called `name`, or null.
constexpr const Recipe* FindRecipe(std::string_view name) { return FindRow(kRecipes, name); }

}  // namespace halfstep
