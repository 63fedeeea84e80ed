// GPT-NeoX and Pythia, as transformers' GPTNeoXForCausalLM.

#include "worker/engine/models/architectures.h"
#include "worker/engine/models/rope.h"

namespace halfstep {
namespace {

struct NeoxConfig {
  int64_t hidden_size;
  int64_t num_layers;
  int64_t num_heads;
  int64_t intermediate_size;
  kernels::Nonlinearity activation;
  nn::AttentionCore::Options attention;
  bool attention_bias;
  bool parallel_residual;
  double dropout;
  double epsilon;
  double init_std;
  bool tied;
};

StatusOr<NeoxConfig> ReadNeox(ConfigReader& reader, Model& model) {
  NeoxConfig config{};
  model.vocabulary = reader.Size("vocab_size", 50432, 1 << 24);
  model.positions = reader.Size(model.positions_key = "max_position_embeddings", 2048, 1 << 24);
  config.hidden_size = model.hidden_size = reader.Size("hidden_size", 6144, 1 << 16);
  config.num_layers = reader.Size("num_hidden_layers", 44, 1024);
  config.num_heads = reader.Size("num_attention_heads", 64, 1 << 16);
  config.intermediate_size = reader.Size("intermediate_size", 24576, 1 << 20);
  config.activation = reader.Activation("hidden_act", "gelu");
  const int64_t head_dim = reader.DivideAmong("num_attention_heads", "hidden_size");
  config.attention = {.head_dim = head_dim,
                      .causal = true,
                      .dropout = reader.Probability("attention_dropout", 0),
                      .rope = ReadRope(reader, head_dim, {"rotary_emb_base", "rotary_pct"})};
  config.attention_bias = reader.Flag("attention_bias", true);
  config.parallel_residual = reader.Flag("use_parallel_residual", true);
  config.dropout = reader.Probability("hidden_dropout", 0);
  config.epsilon = reader.Number("layer_norm_eps", 1e-5, 1e-30, 1);
  config.init_std = reader.Number("initializer_range", 0.02, 0, 1e4);
  config.tied = reader.Flag("tie_word_embeddings", false);
  reader.TokenId("bos_token_id", 0, model.vocabulary);
  reader.TokenId("eos_token_id", 2, model.vocabulary);
  // transformers reads none of these.
  reader.PassThrough({"attention_probs_dropout_prob", "hidden_dropout_prob", "is_decoder"});
  HS_RETURN_IF_ERROR(reader.Finish());
  return config;
}

void AddBlock(Model& model, const NeoxConfig& config, int64_t layer) {
  const std::string name = fmt::format("gpt_neox.layers.{}", layer);
  const auto linear = [&](const char* part, int64_t in, int64_t out, bool bias) {
    return nn::Linear(model, name + part, {.in = in, .out = out, .bias = bias}, config.init_std);
  };
  const nn::Norm attention_norm(model, name + ".input_layernorm", config.hidden_size,
                                config.epsilon);
  const nn::Linear qkv_proj = linear(".attention.query_key_value", config.hidden_size,
                                     3 * config.hidden_size, config.attention_bias);
  const nn::AttentionCore attention(model, name + ".attention", name + ".attention.dropout",
                                    config.attention);
  const nn::Linear o_proj =
      linear(".attention.dense", config.hidden_size, config.hidden_size, config.attention_bias);
  const nn::Dropout attention_output_dropout(model, name + ".post_attention_dropout",
                                             config.dropout);
  const nn::Norm mlp_norm(model, name + ".post_attention_layernorm", config.hidden_size,
                          config.epsilon);
  const nn::Linear up_proj =
      linear(".mlp.dense_h_to_4h", config.hidden_size, config.intermediate_size, true);
  const std::string_view activation = model.Name(name + ".mlp.act");
  const nn::Linear down_proj =
      linear(".mlp.dense_4h_to_h", config.intermediate_size, config.hidden_size, true);
  const nn::Dropout mlp_dropout(model, name + ".post_mlp_dropout", config.dropout);

  model.AddSegment(name, [=](Tape& tape, const Batch& batch, const Bundle& in) -> Bundle {
    // Each head has its query, its key and its value in a row.
    const Variable qkv = qkv_proj(tape, attention_norm(tape, in.hidden));
    const int64_t size = config.attention.head_dim;
    const auto third = [&](int64_t part) {
      return ops::Heads{qkv, config.num_heads, part * size, 3 * size};
    };
    const Variable attended =
        attention.SelfAttend(tape, batch, batch.tokens, third(0), third(1), third(2));
    const Variable x =
        o_proj.AddTo(tape, in.hidden, attended, attention_output_dropout.Mask(tape, batch.tokens));
    const Variable intermediate = ops::Activate(
        tape, activation, up_proj(tape, mlp_norm(tape, config.parallel_residual ? in.hidden : x)),
        config.activation);
    return {.hidden = down_proj.AddTo(tape, x, intermediate, mlp_dropout.Mask(tape, batch.tokens))};
  });
}

}  // namespace

Status BuildGptNeox(ConfigReader& reader, Model& model) {
  HS_ASSIGN_OR_RETURN(const NeoxConfig config, ReadNeox(reader, model));
  model.config_json = reader.Export("GPTNeoXForCausalLM");
  model.layout = {.base_prefix = "gpt_neox.",
                  .stacks = {{"gpt_neox.layers.", "num_hidden_layers"}},
                  .aliases = {{"embed_out.weight", {"lm_head.weight"}}}};

  const nn::Embedding embed_tokens(model, "gpt_neox.embed_in", model.vocabulary, config.hidden_size,
                                   config.init_std);
  const nn::Dropout dropout(model, "gpt_neox.emb_dropout", config.dropout);
  model.AddSegment(
      "gpt_neox.embed_in", [=](Tape& tape, const Batch& batch, const Bundle& /*in*/) -> Bundle {
        return {.hidden = dropout(tape, batch.tokens, embed_tokens(tape, batch.tokens.ids))};
      });
  for (int64_t layer = 0; layer < config.num_layers; ++layer) AddBlock(model, config, layer);
  const nn::Norm norm(model, "gpt_neox.final_layer_norm", config.hidden_size, config.epsilon);
  nn::AddHeadSegment(model, "embed_out", norm,
                     {model, "embed_out", embed_tokens, config.tied, config.init_std});
  return OkStatus();
}

}  // namespace halfstep
