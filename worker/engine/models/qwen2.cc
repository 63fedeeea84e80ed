// Qwen2 and Qwen2.5, as transformers' Qwen2ForCausalLM: Llama with biases on queries, keys and
// values.

#include <algorithm>

#include "worker/engine/models/architectures.h"
#include "worker/engine/models/llama.h"

namespace halfstep {

Status BuildQwen2(ConfigReader& reader, Model& model) {
  reader.Require("use_sliding_window", false);
  reader.Require("use_mrope", false);
  const nlohmann::json kinds = reader.Remove("layer_types");
  if (!std::ranges::all_of(kinds,
                           [](const nlohmann::json& kind) { return kind == "full_attention"; }))
    reader.Refuse("layer_types", "is not supported, other than with full_attention in every layer");
  reader.PassThrough({"bos_token_id", "eos_token_id", "max_window_layers", "sliding_window"});
  return BuildLlamaVariant(reader,
                           {.architecture = "Qwen2ForCausalLM",
                            .vocabulary = 151936,
                            .positions = 32768,
                            .inner = 22016,
                            .biased_qkv = true},
                           model);
}

}  // namespace halfstep
