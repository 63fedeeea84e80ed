// The decoder of the Llama family: RMSNorm before attention and the MLP, RoPE, grouped-query
// attention and a gated MLP. A variant reads a DecoderConfig, edits its layers, and builds it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "worker/engine/models/config_reader.h"
#include "worker/engine/nn/attention.h"

namespace halfstep {

// A DecoderLayerConfig describes one block. Blocks may differ in everything but hidden_size.
struct DecoderLayerConfig {
  nn::Attention::Shape attention;     // The heads, the biases of q, k and v, and q_norm and k_norm.
  nn::AttentionCore::Options scores;  // head_dim, RoPE, and the scores' scale and dropout.
  // How many of the latest tokens a query sees, itself included; unset for all. No kernel has a
  // window, so BuildDecoder refuses one that is shorter than max_position_embeddings.
  std::optional<int64_t> sliding_window;
  bool o_proj_bias = false;            // Whether the attention's output projection has a bias.
  int64_t intermediate_size = 0;       // The features inside the MLP.
  kernels::Nonlinearity activation{};  // The function on the output of gate_proj.
  bool mlp_bias = false;               // Whether gate_proj, up_proj and down_proj have biases.
};

// A DecoderConfig describes a whole decoder. Members have the meanings of config.json's keys.
struct DecoderConfig {
  int64_t vocab_size = 0;
  int64_t max_position_embeddings = 0;
  int64_t hidden_size = 0;
  double rms_norm_eps = 0;
  double initializer_range = 0;
  bool tie_word_embeddings = false;
  std::vector<DecoderLayerConfig> layers;  // One entry for each of num_hidden_layers.
};

// DecoderDefaults holds the defaults that differ between the variants' classes in `transformers`.
struct DecoderDefaults {
  int64_t vocab_size = 0;
  int64_t max_position_embeddings = 0;
  int64_t intermediate_size = 0;
  std::optional<int64_t> num_key_value_heads;  // Unset for num_attention_heads.
  std::optional<int64_t> head_dim;             // Unset for hidden_size / num_attention_heads.
};

// Reads the keys that all variants share, with `defaults` for those that are missing. The layers
// come back equal, without biases, q_norm, k_norm or a window. Faults stay in `reader`.
DecoderConfig ReadDecoderConfig(ConfigReader& reader, const DecoderDefaults& defaults);

// Reads the key sliding_window, which is 4096 if missing. Returns nothing if the key is null.
std::optional<int64_t> ReadSlidingWindow(ConfigReader& reader);

// Fills the empty `model` from `config`, or returns the first fault in `reader`, so call this
// function after every key is read. `architecture` is the model's class in `transformers`.
Status BuildDecoder(ConfigReader& reader, const DecoderConfig& config,
                    const std::string& architecture, Model& model);

}  // namespace halfstep
