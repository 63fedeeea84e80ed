#pragma once

#include <cstdint>

namespace halfstep {

// What a model learns from text. An architecture names it, and the data is cut to fit.
enum class Objective : uint8_t {
  kNextToken,    // Each token, from those before it.
  kMaskedToken,  // Some hidden tokens, from all the others.
  kTranslation,  // Each token of a target, from those before it and a whole source.
};

// Returns the value of a job's `task` that stands for `objective`.
constexpr const char* TaskOf(Objective objective) {
  return objective == Objective::kNextToken     ? "causal_lm"
         : objective == Objective::kMaskedToken ? "masked_lm"
                                                : "seq2seq";
}

}  // namespace halfstep
