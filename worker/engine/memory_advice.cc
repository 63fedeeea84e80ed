#include "worker/engine/memory_advice.h"

#include <fmt/format.h>

#include "common/recipe.h"
#include "common/spec/spec.h"

namespace halfstep {

std::string MemoryAdvice(const v1::JobSpec& spec) {
  std::string advice = spec.batch().micro_size() > 1
                           ? "lower batch.micro_size or data.sequence_length"
                           : "lower data.sequence_length";
  if (FindRecipe(spec.precision().recipe())->masters == DType::kF32)
    advice += SumsExactly(spec) ? ", or give up precision.reduce: exact"
                                : ", or set precision.recipe to fp16_lean";
  if (spec.model().has_recompute() && !spec.model().recompute())
    advice += ", or turn model.recompute on";
  if (spec.model().has_pretrained() && !spec.model().has_lora())
    advice += ", or train only a model.lora";
  return advice + " (a new length means starting again, with --from-step 0)";
}

std::vector<std::string> MemorySettings(const v1::JobSpec& spec) {
  if (const int32_t size = spec.batch().micro_size(); size > 1)
    return {fmt::format("batch.micro_size={}", size / 2)};
  if (!spec.model().recompute()) return {"model.recompute=true"};
  if (SumsExactly(spec)) return {"precision.reduce=fp32"};
  if (FindRecipe(spec.precision().recipe())->masters == DType::kF32)
    return {"precision.recipe=fp16_lean"};
  return {};
}

}  // namespace halfstep
