// Llama 1 to 3 and SmolLM, as transformers' LlamaForCausalLM.

#include "worker/engine/models/llama.h"

#include "worker/engine/models/architectures.h"
#include "worker/engine/models/rope.h"

namespace halfstep {
namespace {

struct LlamaConfig {
  nn::Attention::Shape shape;
  nn::AttentionCore::Options attention;
  int64_t layers;
  int64_t inner;
  kernels::Nonlinearity activation;
  double epsilon;
  double deviation;
  bool tied;
};

StatusOr<LlamaConfig> ReadLlama(ConfigReader& reader, const LlamaVariant& variant, Model& model) {
  LlamaConfig config{};
  model.vocabulary = reader.Size("vocab_size", variant.vocabulary, 1 << 24);
  model.positions =
      reader.Size(model.positions_key = "max_position_embeddings", variant.positions, 1 << 24);
  config.shape.width = model.width = reader.Size("hidden_size", 4096, 1 << 16);
  config.shape.heads = reader.Size("num_attention_heads", 32, 1 << 16);
  config.shape.key_heads = reader.Size("num_key_value_heads", config.shape.heads, 1 << 16);
  config.shape.bias = variant.biased_qkv;
  reader.DivideAmong("num_key_value_heads", "num_attention_heads");
  const int64_t head_size = reader.Has("head_dim")
                                ? reader.Size("head_dim", 1, 1 << 12)
                                : reader.DivideAmong("num_attention_heads", "hidden_size");
  reader.PassThrough({"head_dim"});
  config.attention = {.head_size = head_size,
                      .causal = true,
                      .dropout = reader.Probability("attention_dropout", 0),
                      .angles = ReadRope(reader, head_size)};
  config.layers = reader.Size("num_hidden_layers", 32, 1024);
  config.inner = reader.Size("intermediate_size", variant.inner, 1 << 20);
  config.activation = reader.Activation("hidden_act", "silu");
  config.epsilon = reader.Number("rms_norm_eps", 1e-6, 1e-30, 1);
  config.deviation = reader.Number("initializer_range", 0.02, 0, 1e4);
  config.tied = reader.Flag("tie_word_embeddings", false);
  HS_RETURN_IF_ERROR(reader.Finish());
  return config;
}

void AddBlock(Model& model, const LlamaConfig& config, const LlamaVariant& variant, int64_t layer) {
  const std::string name = fmt::format("model.layers.{}", layer);
  const int64_t width = config.shape.width;
  const auto linear = [&](const char* part, int64_t in, int64_t out, bool bias) {
    return nn::Linear(model, name + part, {.in = in, .out = out, .bias = bias}, config.deviation);
  };
  const nn::Norm norm_1(model, name + ".input_layernorm", width, config.epsilon,
                        nn::Norm::Kind::kRms);
  const nn::Attention attention(model, name + ".self_attn", config.shape, config.attention,
                                config.deviation);
  const nn::Linear mix =
      linear(".self_attn.o_proj", config.shape.heads * config.attention.head_size, width,
             variant.biased_mix);
  const nn::Norm norm_2(model, name + ".post_attention_layernorm", width, config.epsilon,
                        nn::Norm::Kind::kRms);
  const nn::Linear gate = linear(".mlp.gate_proj", width, config.inner, variant.biased_mlp);
  const nn::Linear up = linear(".mlp.up_proj", width, config.inner, variant.biased_mlp);
  const std::string_view activation = model.Name(name + ".mlp.act_fn");
  const nn::Linear down = linear(".mlp.down_proj", config.inner, width, variant.biased_mlp);

  model.AddSegment(name, [=](Tape& tape, const Batch& batch, const Bundle& in) -> Bundle {
    const Variable x =
        mix(tape, attention.Within(tape, batch, batch.tokens, norm_1(tape, in.hidden)), &in.hidden);
    const Variable normal = norm_2(tape, x);
    const Variable factor = up(tape, normal);
    return {.hidden = down(
                tape,
                ops::Activate(tape, activation, gate(tape, normal), config.activation, &factor),
                &x)};
  });
}

}  // namespace

Status BuildLlamaVariant(ConfigReader& reader, const LlamaVariant& variant, Model& model) {
  HS_ASSIGN_OR_RETURN(const LlamaConfig config, ReadLlama(reader, variant, model));
  model.config_json = reader.Export(variant.architecture);
  model.layout = {.base_prefix = "model.", .stacks = {{"model.layers.", "num_hidden_layers"}}};

  const nn::Embedding words(model, "model.embed_tokens", model.vocabulary, config.shape.width,
                            config.deviation);
  model.AddSegment("model.embed_tokens",
                   [=](Tape& tape, const Batch& batch, const Bundle& /*in*/) -> Bundle {
                     return {.hidden = words(tape, batch.tokens.ids)};
                   });
  for (int64_t layer = 0; layer < config.layers; ++layer) AddBlock(model, config, variant, layer);
  const nn::Norm norm(model, "model.norm", config.shape.width, config.epsilon,
                      nn::Norm::Kind::kRms);
  nn::AddHeadSegment(model, "lm_head", norm,
                     {model, "lm_head", words, config.tied, config.deviation});
  return OkStatus();
}

Status BuildLlama(ConfigReader& reader, Model& model) {
  const bool biased = reader.Flag("attention_bias", false);
  reader.TokenId("bos_token_id", 1, /*vocabulary=*/3);
  reader.TokenId("eos_token_id", 2, /*vocabulary=*/3);
  reader.Require("rope_interleaved", false);
  // pretraining_tp only ever changed the order of sums.
  reader.PassThrough({"is_llama_config", "max_sequence_length", "pretraining_tp"});
  return BuildLlamaVariant(reader,
                           {.architecture = "LlamaForCausalLM",
                            .vocabulary = 32000,
                            .positions = 2048,
                            .inner = 11008,
                            .biased_qkv = biased,
                            .biased_mix = biased,
                            .biased_mlp = reader.Flag("mlp_bias", false)},
                           model);
}

}  // namespace halfstep
