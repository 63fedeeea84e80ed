// GPT-2, as transformers' GPT2LMHeadModel.

#include <cmath>

#include "worker/engine/models/architectures.h"
#include "worker/engine/models/config_reader.h"
#include "worker/engine/nn/attention.h"

namespace halfstep {
namespace {

struct Gpt2Config {
  int64_t vocabulary;
  int64_t positions;
  int64_t width;
  int64_t layers;
  int64_t heads;
  int64_t inner;
  kernels::Nonlinearity activation;
  double residual_dropout;
  double embedding_dropout;
  double attention_dropout;
  double epsilon;
  double deviation;
  bool scale_by_head_size;
  bool scale_by_layer;
  bool tied;
};

StatusOr<Gpt2Config> ReadGpt2(ConfigReader& reader) {
  reader.Alias("hidden_size", "n_embd");
  reader.Alias("max_position_embeddings", "n_positions");
  reader.Alias("num_attention_heads", "n_head");
  reader.Alias("num_hidden_layers", "n_layer");
  Gpt2Config config{};
  config.vocabulary = reader.Size("vocab_size", 50257, 1 << 24);
  config.positions = reader.Size("n_positions", 1024, 1 << 24);
  config.width = reader.Size("n_embd", 768, 1 << 16);
  config.layers = reader.Size("n_layer", 12, 1024);
  config.heads = reader.Size("n_head", 12, 1 << 16);
  config.inner = reader.Size("n_inner", 4 * config.width, 1 << 20);
  config.activation = reader.Activation("activation_function", "gelu_new");
  config.residual_dropout = reader.Probability("resid_pdrop", 0.1);
  config.embedding_dropout = reader.Probability("embd_pdrop", 0.1);
  config.attention_dropout = reader.Probability("attn_pdrop", 0.1);
  config.epsilon = reader.Number("layer_norm_epsilon", 1e-5, 1e-30, 1);
  config.deviation = reader.Number("initializer_range", 0.02, 0, 1e4);
  config.scale_by_head_size = reader.Flag("scale_attn_weights", true);
  config.scale_by_layer = reader.Flag("scale_attn_by_inverse_layer_idx", false);
  config.tied = reader.Flag("tie_word_embeddings", true);
  reader.Flag("reorder_and_upcast_attn", false);  // Scores are in FP32 either way.
  reader.TokenId("bos_token_id", 50256, config.vocabulary);
  reader.TokenId("eos_token_id", 50256, config.vocabulary);
  reader.PassThrough({"n_ctx", "n_special", "predict_special_tokens", "summary_activation",
                      "summary_first_dropout", "summary_proj_to_labels", "summary_type",
                      "summary_use_proj"});
  reader.DivideAmong("n_head", "n_embd");
  HS_RETURN_IF_ERROR(reader.Finish());
  return config;
}

void AddBlock(Model& model, const Gpt2Config& config, int64_t layer) {
  const std::string name = fmt::format("transformer.h.{}", layer);
  const auto conv1d = [&](const char* part, int64_t in, int64_t out, double deviation) {
    return nn::Linear(model, name + part, {in, out, ops::WeightLayout::kInputMajor}, deviation);
  };
  // Every block adds to the residual stream twice, and this keeps its variance level with depth.
  const double residual_deviation = config.deviation / std::sqrt(2 * config.layers);
  const nn::Norm norm_1(model, name + ".ln_1", config.width, config.epsilon);
  const nn::Linear qkv = conv1d(".attn.c_attn", config.width, 3 * config.width, config.deviation);
  const nn::Linear mix = conv1d(".attn.c_proj", config.width, config.width, residual_deviation);
  const nn::Norm norm_2(model, name + ".ln_2", config.width, config.epsilon);
  const nn::Linear up = conv1d(".mlp.c_fc", config.width, config.inner, config.deviation);
  const nn::Linear down = conv1d(".mlp.c_proj", config.inner, config.width, residual_deviation);
  const nn::Dropout mix_dropout(model, name + ".attn.resid_dropout", config.residual_dropout);
  const nn::Dropout down_dropout(model, name + ".mlp.dropout", config.residual_dropout);
  const std::string_view activation = model.Name(name + ".mlp.act");
  double scale = config.scale_by_head_size ? 1 / std::sqrt(config.width / config.heads) : 1;
  if (config.scale_by_layer) scale /= static_cast<double>(layer + 1);
  const nn::AttentionCore attention(model, name + ".attn", name + ".attn.attn_dropout",
                                    {.head_size = config.width / config.heads,
                                     .scale = scale,
                                     .causal = true,
                                     .dropout = config.attention_dropout});

  model.AddSegment(name, [=](Tape& tape, const Batch& batch, const Bundle& in) -> Bundle {
    const Variable all = qkv(tape, norm_1(tape, in.hidden));
    const auto third = [&](int64_t part) {
      return ops::Heads{all, config.heads, part * config.width};
    };
    const Variable seen = attention.Within(tape, batch, batch.tokens, third(0), third(1), third(2));
    const Variable x = mix.AddTo(tape, in.hidden, seen, mix_dropout.Mask(tape, batch.tokens));
    const Variable inner =
        ops::Activate(tape, activation, up(tape, norm_2(tape, x)), config.activation);
    return {.hidden = down.AddTo(tape, x, inner, down_dropout.Mask(tape, batch.tokens))};
  });
}

}  // namespace

Status BuildGpt2(ConfigReader& reader, Model& model) {
  HS_ASSIGN_OR_RETURN(const Gpt2Config config, ReadGpt2(reader));
  model.vocabulary = config.vocabulary;
  model.width = config.width;
  model.positions = config.positions;
  model.positions_key = "n_positions";
  model.config_json = reader.Export("GPT2LMHeadModel");
  model.layout = {.base_prefix = "transformer.", .stacks = {{"transformer.h.", "n_layer"}}};

  const nn::Embedding words(model, "transformer.wte", config.vocabulary, config.width,
                            config.deviation);
  const nn::Embedding places(model, "transformer.wpe", config.positions, config.width,
                             config.deviation);
  const nn::Dropout dropout(model, "transformer.drop", config.embedding_dropout);
  model.AddSegment(
      "transformer.wte", [=](Tape& tape, const Batch& batch, const Bundle& /*in*/) -> Bundle {
        const Variable word = words(tape, batch.tokens.ids);
        return {.hidden = dropout(tape, batch.tokens, places(tape, batch.tokens.positions, &word))};
      });

  for (int64_t layer = 0; layer < config.layers; ++layer) AddBlock(model, config, layer);

  const nn::Norm norm(model, "transformer.ln_f", config.width, config.epsilon);
  nn::AddHeadSegment(model, "lm_head", norm,
                     {model, "lm_head", words, config.tied, config.deviation});
  return OkStatus();
}

}  // namespace halfstep
