// Mistral, as transformers' MistralForCausalLM: Llama without biases, and with one sliding window
// for all layers.

#include "worker/engine/models/architectures.h"
#include "worker/engine/models/decoder.h"

namespace halfstep {

Status BuildMistral(ConfigReader& reader, Model& model) {
  if (!reader.Remove("layer_types").is_null())
    reader.RefuseAsUnsupported(
        "layer_types",
        "makes this a Ministral model, which is not supported; set it to null to train a "
        "Mistral model, whose layers are all alike");
  DecoderConfig config = ReadDecoderConfig(reader, {.vocab_size = 32000,
                                                    .max_position_embeddings = 131072,
                                                    .intermediate_size = 14336,
                                                    .num_key_value_heads = 8});
  const std::optional<int64_t> window = ReadSlidingWindow(reader);
  for (DecoderLayerConfig& layer : config.layers) layer.sliding_window = window;
  reader.TokenId("bos_token_id", 1, config.vocab_size);
  reader.TokenId("eos_token_id", 2, config.vocab_size);
  return BuildDecoder(reader, config, "MistralForCausalLM", model);
}

}  // namespace halfstep
