// Qwen2 and Qwen2.5, as transformers' Qwen2ForCausalLM: Llama with biases on queries, keys and
// values. Qwen3, as Qwen3ForCausalLM: Llama with an RMSNorm over each head of the queries and keys.

#include <algorithm>

#include "worker/engine/models/architectures.h"
#include "worker/engine/models/decoder.h"

namespace halfstep {
namespace {

using Json = nlohmann::json;

// Returns the layer_types that `transformers` derives from max_window_layers.
Json DefaultLayerTypes(ConfigReader& reader, int64_t num_layers, bool has_window) {
  const Json first = reader.Peek("max_window_layers", 28);
  if (has_window && !first.is_number_integer())
    reader.Refuse("max_window_layers",
                  fmt::format("is {}, but must be a whole number", first.dump()));
  Json types = Json::array();
  for (int64_t layer = 0; layer < num_layers; ++layer)
    types.push_back(has_window && first <= layer ? "sliding_attention" : "full_attention");
  return types;
}

// Gives the sliding window to the layers that have it in `transformers`.
void ReadWindows(ConfigReader& reader, std::vector<DecoderLayerConfig>& layers) {
  reader.PassThrough({"max_window_layers", "sliding_window"});
  const Json enabled = reader.Peek("use_sliding_window", false);
  if (!enabled.is_boolean() && !enabled.is_null())
    reader.Refuse("use_sliding_window",
                  fmt::format("is {}, but must be true or false", enabled.dump()));
  const std::optional<int64_t> window = enabled == true ? ReadSlidingWindow(reader) : std::nullopt;

  // The export leaves the list out where it can, since a job may change the number of layers.
  const Json listed = reader.Remove("layer_types");
  const Json types =
      listed.is_null() ? DefaultLayerTypes(reader, std::ssize(layers), window.has_value()) : listed;
  const auto is_supported = [&](const Json& type) {
    return type == "full_attention" || (window && type == "sliding_attention");
  };
  if (!types.is_array() || !std::ranges::all_of(types, is_supported)) {
    reader.RefuseAsUnsupported(
        "layer_types",
        "is not supported, other than as a list of full_attention, and of "
        "sliding_attention if use_sliding_window is true and sliding_window is not null");
    return;
  }
  for (size_t index = 0; index < std::min(layers.size(), types.size()); ++index) {
    if (types[index] == "sliding_attention") layers[index].sliding_window = window;
  }
  if (!window || listed.is_null()) return;
  // Without the list, max_window_layers would choose the export's sliding layers.
  Json kept = Json::array();
  for (const DecoderLayerConfig& layer : layers)
    kept.push_back(layer.sliding_window ? "sliding_attention" : "full_attention");
  reader.Set("layer_types", std::move(kept));
}

}  // namespace

Status BuildQwen2(ConfigReader& reader, Model& model) {
  DecoderConfig config = ReadDecoderConfig(
      reader, {.vocab_size = 151936, .max_position_embeddings = 32768, .intermediate_size = 22016});
  for (DecoderLayerConfig& layer : config.layers) layer.attention.qkv_bias = true;
  ReadWindows(reader, config.layers);
  reader.Require("use_mrope", false);
  reader.PassThrough({"bos_token_id", "eos_token_id"});
  return BuildDecoder(reader, config, "Qwen2ForCausalLM", model);
}

Status BuildQwen3(ConfigReader& reader, Model& model) {
  DecoderConfig config = ReadDecoderConfig(reader, {.vocab_size = 151936,
                                                    .max_position_embeddings = 32768,
                                                    .intermediate_size = 22016,
                                                    .num_key_value_heads = 32,
                                                    .head_dim = 128});
  const bool attention_bias = reader.Flag("attention_bias", false);
  for (DecoderLayerConfig& layer : config.layers) {
    layer.attention.qkv_bias = layer.o_proj_bias = attention_bias;
    layer.attention.qk_norm_epsilon = config.rms_norm_eps;
  }
  ReadWindows(reader, config.layers);
  reader.PassThrough({"bos_token_id", "eos_token_id"});
  return BuildDecoder(reader, config, "Qwen3ForCausalLM", model);
}

}  // namespace halfstep
