// GPT-NeoX and Pythia, as transformers' GPTNeoXForCausalLM.

#include "worker/engine/models/architectures.h"
#include "worker/engine/models/rope.h"

namespace halfstep {
namespace {

struct NeoxConfig {
  int64_t width;
  int64_t layers;
  int64_t heads;
  int64_t inner;
  kernels::Nonlinearity activation;
  nn::AttentionCore::Options attention;
  bool attention_bias;
  bool parallel;
  double dropout;
  double epsilon;
  double deviation;
  bool tied;
};

StatusOr<NeoxConfig> ReadNeox(ConfigReader& reader, Model& model) {
  NeoxConfig config{};
  model.vocabulary = reader.Size("vocab_size", 50432, 1 << 24);
  model.positions = reader.Size(model.positions_key = "max_position_embeddings", 2048, 1 << 24);
  config.width = model.width = reader.Size("hidden_size", 6144, 1 << 16);
  config.layers = reader.Size("num_hidden_layers", 44, 1024);
  config.heads = reader.Size("num_attention_heads", 64, 1 << 16);
  config.inner = reader.Size("intermediate_size", 24576, 1 << 20);
  config.activation = reader.Activation("hidden_act", "gelu");
  const int64_t head_size = reader.DivideAmong("num_attention_heads", "hidden_size");
  config.attention = {.head_size = head_size,
                      .causal = true,
                      .dropout = reader.Probability("attention_dropout", 0),
                      .angles = ReadRope(reader, head_size, {"rotary_emb_base", "rotary_pct"})};
  config.attention_bias = reader.Flag("attention_bias", true);
  config.parallel = reader.Flag("use_parallel_residual", true);
  config.dropout = reader.Probability("hidden_dropout", 0);
  config.epsilon = reader.Number("layer_norm_eps", 1e-5, 1e-30, 1);
  config.deviation = reader.Number("initializer_range", 0.02, 0, 1e4);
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
    return nn::Linear(model, name + part, {.in = in, .out = out, .bias = bias}, config.deviation);
  };
  const nn::Norm norm_1(model, name + ".input_layernorm", config.width, config.epsilon);
  const nn::Linear qkv =
      linear(".attention.query_key_value", config.width, 3 * config.width, config.attention_bias);
  const nn::AttentionCore attention(model, name + ".attention", name + ".attention.dropout",
                                    config.attention);
  const nn::Linear mix =
      linear(".attention.dense", config.width, config.width, config.attention_bias);
  const nn::Dropout mix_dropout(model, name + ".post_attention_dropout", config.dropout);
  const nn::Norm norm_2(model, name + ".post_attention_layernorm", config.width, config.epsilon);
  const nn::Linear up = linear(".mlp.dense_h_to_4h", config.width, config.inner, true);
  const std::string_view activation = model.Name(name + ".mlp.act");
  const nn::Linear down = linear(".mlp.dense_4h_to_h", config.inner, config.width, true);
  const nn::Dropout down_dropout(model, name + ".post_mlp_dropout", config.dropout);

  model.AddSegment(name, [=](Tape& tape, const Batch& batch, const Bundle& in) -> Bundle {
    // Each head has its query, its key and its value in a row.
    const Variable all = qkv(tape, norm_1(tape, in.hidden));
    const int64_t size = config.attention.head_size;
    const auto third = [&](int64_t part) {
      return ops::Heads{all, config.heads, part * size, 3 * size};
    };
    const Variable seen = attention.Within(tape, batch, batch.tokens, third(0), third(1), third(2));
    const Variable x = mix.AddTo(tape, in.hidden, seen, mix_dropout.Mask(tape, batch.tokens));
    const Variable inner =
        ops::Activate(tape, activation, up(tape, norm_2(tape, config.parallel ? in.hidden : x)),
                      config.activation);
    return {.hidden = down.AddTo(tape, x, inner, down_dropout.Mask(tape, batch.tokens))};
  });
}

}  // namespace

Status BuildGptNeox(ConfigReader& reader, Model& model) {
  HS_ASSIGN_OR_RETURN(const NeoxConfig config, ReadNeox(reader, model));
  model.config_json = reader.Export("GPTNeoXForCausalLM");
  model.layout = {.base_prefix = "gpt_neox.",
                  .stacks = {{"gpt_neox.layers.", "num_hidden_layers"}},
                  .aliases = {{"embed_out.weight", {"lm_head.weight"}}}};

  const nn::Embedding words(model, "gpt_neox.embed_in", model.vocabulary, config.width,
                            config.deviation);
  const nn::Dropout dropout(model, "gpt_neox.emb_dropout", config.dropout);
  model.AddSegment("gpt_neox.embed_in",
                   [=](Tape& tape, const Batch& batch, const Bundle& /*in*/) -> Bundle {
                     return {.hidden = dropout(tape, batch.tokens, words(tape, batch.tokens.ids))};
                   });
  for (int64_t layer = 0; layer < config.layers; ++layer) AddBlock(model, config, layer);
  const nn::Norm norm(model, "gpt_neox.final_layer_norm", config.width, config.epsilon);
  nn::AddHeadSegment(model, "embed_out", norm,
                     {model, "embed_out", words, config.tied, config.deviation});
  return OkStatus();
}

}  // namespace halfstep
