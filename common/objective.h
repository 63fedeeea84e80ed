#pragma once

#include <cstdint>

namespace halfstep {

// What a model learns from text. An architecture names it, and the data is cut to fit.
enum class Objective : uint8_t {
  kNextToken,    // Each token, from those before it.
  kMaskedToken,  // Some hidden tokens, from all the others.
  kTranslation,  // Each token of a target, from those before it and a whole source.
};

}  // namespace halfstep
