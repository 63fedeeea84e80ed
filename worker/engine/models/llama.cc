// Llama 1 to 3 and SmolLM, as transformers' LlamaForCausalLM.

#include "worker/engine/models/architectures.h"
#include "worker/engine/models/decoder.h"

namespace halfstep {

Status BuildLlama(ConfigReader& reader, Model& model) {
  DecoderConfig config = ReadDecoderConfig(
      reader, {.vocab_size = 32000, .max_position_embeddings = 2048, .intermediate_size = 11008});
  const bool attention_bias = reader.Flag("attention_bias", false);
  const bool mlp_bias = reader.Flag("mlp_bias", false);
  for (DecoderLayerConfig& layer : config.layers) {
    layer.attention.qkv_bias = layer.o_proj_bias = attention_bias;
    layer.mlp_bias = mlp_bias;
  }
  reader.TokenId("bos_token_id", 1, /*vocab_size=*/3);
  reader.TokenId("eos_token_id", 2, /*vocab_size=*/3);
  reader.Require("rope_interleaved", false);
  // pretraining_tp only ever changed the order of sums.
  reader.PassThrough({"is_llama_config", "max_sequence_length", "pretraining_tp"});
  return BuildDecoder(reader, config, "LlamaForCausalLM", model);
}

}  // namespace halfstep
