#include "worker/engine/models/decoder.h"

#include "worker/engine/models/rope.h"

namespace halfstep {
namespace {

int64_t ReadKeyValueHeads(ConfigReader& reader, int64_t num_heads,
                          std::optional<int64_t> fallback) {
  // In `transformers`, null means one for each query head, even where a missing key does not.
  if (reader.Peek("num_key_value_heads", 1).is_null()) reader.Set("num_key_value_heads", num_heads);
  const int64_t count = reader.Size("num_key_value_heads", fallback.value_or(num_heads), 1 << 16);
  reader.DivideAmong("num_key_value_heads", "num_attention_heads");
  return count;
}

int64_t ReadHeadDim(ConfigReader& reader, std::optional<int64_t> fallback) {
  reader.PassThrough({"head_dim"});
  // Stored fingerprints hold any head_dim that a config gives, which the default of 1 ensures.
  return fallback || reader.Has("head_dim")
             ? reader.Size("head_dim", fallback.value_or(1), 1 << 12)
             : reader.DivideAmong("num_attention_heads", "hidden_size");
}

// A window that spans the longest sequence hides no token, and so equals full attention.
void RefuseWindowsThatHideTokens(ConfigReader& reader, const DecoderConfig& config) {
  for (const DecoderLayerConfig& layer : config.layers) {
    const int64_t window = layer.sliding_window.value_or(config.max_position_embeddings);
    if (window >= config.max_position_embeddings) continue;
    reader.Refuse(
        "sliding_window",
        fmt::format("is {0}, but the model has {1} positions, and sliding-window attention is not "
                    "supported; set model.config.max_position_embeddings to {0} to train the same "
                    "model on sequences that fit the window, or model.config.sliding_window to {1} "
                    "to change it to full attention",
                    window, config.max_position_embeddings));
    return;
  }
}

nn::Norm RmsNorm(Model& model, const DecoderConfig& config, const std::string& name) {
  return {model, name, config.hidden_size, config.rms_norm_eps, nn::Norm::Kind::kRms};
}

void AddBlock(Model& model, const DecoderConfig& config, const DecoderLayerConfig& layer,
              const std::string& name) {
  const auto linear = [&](const char* part, int64_t in, int64_t out, bool bias) {
    return nn::Linear(model, name + part, {.in = in, .out = out, .bias = bias},
                      config.initializer_range);
  };
  const int64_t hidden_size = config.hidden_size;
  const nn::Norm attention_norm = RmsNorm(model, config, name + ".input_layernorm");
  const nn::Attention attention(model, name + ".self_attn", layer.attention, layer.scores,
                                config.initializer_range);
  const nn::Linear o_proj =
      linear(".self_attn.o_proj", layer.attention.num_heads * layer.scores.head_dim, hidden_size,
             layer.o_proj_bias);
  const nn::Norm mlp_norm = RmsNorm(model, config, name + ".post_attention_layernorm");
  const nn::GatedMlp gated(
      model, name + ".mlp",
      {.in = hidden_size, .out = layer.intermediate_size, .bias = layer.mlp_bias}, layer.activation,
      config.initializer_range);
  const nn::Linear down_proj =
      linear(".mlp.down_proj", layer.intermediate_size, hidden_size, layer.mlp_bias);

  model.AddSegment(name, [=](Tape& tape, const Batch& batch, const Bundle& in) -> Bundle {
    // Temporaries, so that an activation is freed as soon as nothing needs it.
    const Variable x = o_proj(
        tape, attention.SelfAttend(tape, batch, batch.tokens, attention_norm(tape, in.hidden)),
        &in.hidden);
    return {.hidden = down_proj(tape, gated(tape, mlp_norm(tape, x)), &x)};
  });
}

}  // namespace

DecoderConfig ReadDecoderConfig(ConfigReader& reader, const DecoderDefaults& defaults) {
  DecoderConfig config;
  config.vocab_size = reader.Size("vocab_size", defaults.vocab_size, 1 << 24);
  config.max_position_embeddings =
      reader.Size("max_position_embeddings", defaults.max_position_embeddings, 1 << 24);
  config.hidden_size = reader.Size("hidden_size", 4096, 1 << 16);
  config.rms_norm_eps = reader.Number("rms_norm_eps", 1e-6, 1e-30, 1);
  config.initializer_range = reader.Number("initializer_range", 0.02, 0, 1e4);
  config.tie_word_embeddings = reader.Flag("tie_word_embeddings", false);

  DecoderLayerConfig layer;
  const int64_t num_heads = reader.Size("num_attention_heads", 32, 1 << 16);
  layer.attention = {
      .hidden_size = config.hidden_size,
      .num_heads = num_heads,
      .num_key_value_heads = ReadKeyValueHeads(reader, num_heads, defaults.num_key_value_heads),
      .qkv_bias = false};
  const int64_t head_dim = ReadHeadDim(reader, defaults.head_dim);
  layer.scores = {.head_dim = head_dim,
                  .causal = true,
                  .dropout = reader.Probability("attention_dropout", 0),
                  .rope = ReadRope(reader, head_dim)};
  layer.intermediate_size = reader.Size("intermediate_size", defaults.intermediate_size, 1 << 20);
  layer.activation = reader.Activation("hidden_act", "silu");
  config.layers.assign(reader.Size("num_hidden_layers", 32, 1024), layer);
  return config;
}

std::optional<int64_t> ReadSlidingWindow(ConfigReader& reader) {
  const nlohmann::json window = reader.Peek("sliding_window", 4096);
  if (window.is_number_integer() && window >= 1) return window.get<int64_t>();
  if (!window.is_null())
    reader.RefuseAsUnsupported(
        "sliding_window",
        fmt::format("is {}, but must be a whole number from 1, or null", window.dump()));
  return std::nullopt;
}

Status BuildDecoder(ConfigReader& reader, const DecoderConfig& config,
                    const std::string& architecture, Model& model) {
  RefuseWindowsThatHideTokens(reader, config);
  HS_RETURN_IF_ERROR(reader.Finish());
  model.vocabulary = config.vocab_size;
  model.hidden_size = config.hidden_size;
  model.positions = config.max_position_embeddings;
  model.positions_key = "max_position_embeddings";
  model.config_json = reader.Export(architecture);
  model.layout = {.base_prefix = "model.", .stacks = {{"model.layers.", "num_hidden_layers"}}};

  const nn::Embedding embed_tokens(model, "model.embed_tokens", config.vocab_size,
                                   config.hidden_size, config.initializer_range);
  model.AddSegment("model.embed_tokens",
                   [=](Tape& tape, const Batch& batch, const Bundle& /*in*/) -> Bundle {
                     return {.hidden = embed_tokens(tape, batch.tokens.ids)};
                   });
  for (size_t index = 0; index < config.layers.size(); ++index)
    AddBlock(model, config, config.layers[index], fmt::format("model.layers.{}", index));
  const nn::Norm norm = RmsNorm(model, config, "model.norm");
  nn::AddHeadSegment(
      model, "lm_head", norm,
      {model, "lm_head", embed_tokens, config.tie_word_embeddings, config.initializer_range});
  return OkStatus();
}

}  // namespace halfstep
