// GPT-2, as transformers' GPT2LMHeadModel.

#include <cmath>

#include "worker/engine/models/architectures.h"
#include "worker/engine/models/config_reader.h"
#include "worker/engine/nn/attention.h"

namespace halfstep {
namespace {

struct Gpt2Config {
  int64_t vocab_size;
  int64_t positions;
  int64_t hidden_size;
  int64_t num_layers;
  int64_t num_heads;
  int64_t intermediate_size;
  kernels::Nonlinearity activation;
  double residual_dropout;
  double embedding_dropout;
  double attention_dropout;
  double epsilon;
  double init_std;
  bool scale_by_head_dim;
  bool scale_by_layer;
  bool tied;
};

StatusOr<Gpt2Config> ReadGpt2(ConfigReader& reader) {
  reader.Alias("hidden_size", "n_embd");
  reader.Alias("max_position_embeddings", "n_positions");
  reader.Alias("num_attention_heads", "n_head");
  reader.Alias("num_hidden_layers", "n_layer");
  Gpt2Config config{};
  config.vocab_size = reader.Size("vocab_size", 50257, 1 << 24);
  config.positions = reader.Size("n_positions", 1024, 1 << 24);
  config.hidden_size = reader.Size("n_embd", 768, 1 << 16);
  config.num_layers = reader.Size("n_layer", 12, 1024);
  config.num_heads = reader.Size("n_head", 12, 1 << 16);
  config.intermediate_size = reader.Size("n_inner", 4 * config.hidden_size, 1 << 20);
  config.activation = reader.Activation("activation_function", "gelu_new");
  config.residual_dropout = reader.Probability("resid_pdrop", 0.1);
  config.embedding_dropout = reader.Probability("embd_pdrop", 0.1);
  config.attention_dropout = reader.Probability("attn_pdrop", 0.1);
  config.epsilon = reader.Number("layer_norm_epsilon", 1e-5, 1e-30, 1);
  config.init_std = reader.Number("initializer_range", 0.02, 0, 1e4);
  config.scale_by_head_dim = reader.Flag("scale_attn_weights", true);
  config.scale_by_layer = reader.Flag("scale_attn_by_inverse_layer_idx", false);
  config.tied = reader.Flag("tie_word_embeddings", true);
  reader.Flag("reorder_and_upcast_attn", false);  // Scores are in FP32 either way.
  reader.TokenId("bos_token_id", 50256, config.vocab_size);
  reader.TokenId("eos_token_id", 50256, config.vocab_size);
  reader.PassThrough({"n_ctx", "n_special", "predict_special_tokens", "summary_activation",
                      "summary_first_dropout", "summary_proj_to_labels", "summary_type",
                      "summary_use_proj"});
  reader.DivideAmong("n_head", "n_embd");
  HS_RETURN_IF_ERROR(reader.Finish());
  return config;
}

void AddBlock(Model& model, const Gpt2Config& config, int64_t layer) {
  const std::string name = fmt::format("transformer.h.{}", layer);
  const auto conv1d = [&](const char* part, int64_t in, int64_t out, double init_std) {
    return nn::Linear(model, name + part, {in, out, ops::WeightLayout::kInputMajor}, init_std);
  };
  // Every block adds to the residual stream twice, and this keeps its variance level with depth.
  const double residual_init_std = config.init_std / std::sqrt(2 * config.num_layers);
  const nn::Norm attention_norm(model, name + ".ln_1", config.hidden_size, config.epsilon);
  const nn::Linear qkv_proj =
      conv1d(".attn.c_attn", config.hidden_size, 3 * config.hidden_size, config.init_std);
  const nn::Linear o_proj =
      conv1d(".attn.c_proj", config.hidden_size, config.hidden_size, residual_init_std);
  const nn::Norm mlp_norm(model, name + ".ln_2", config.hidden_size, config.epsilon);
  const nn::Linear up_proj =
      conv1d(".mlp.c_fc", config.hidden_size, config.intermediate_size, config.init_std);
  const nn::Linear down_proj =
      conv1d(".mlp.c_proj", config.intermediate_size, config.hidden_size, residual_init_std);
  const nn::Dropout attention_output_dropout(model, name + ".attn.resid_dropout",
                                             config.residual_dropout);
  const nn::Dropout mlp_dropout(model, name + ".mlp.dropout", config.residual_dropout);
  const std::string_view activation = model.Name(name + ".mlp.act");
  double scale =
      config.scale_by_head_dim ? 1 / std::sqrt(config.hidden_size / config.num_heads) : 1;
  if (config.scale_by_layer) scale /= static_cast<double>(layer + 1);
  const nn::AttentionCore attention(model, name + ".attn", name + ".attn.attn_dropout",
                                    {.head_dim = config.hidden_size / config.num_heads,
                                     .scale = scale,
                                     .causal = true,
                                     .dropout = config.attention_dropout});

  model.AddSegment(name, [=](Tape& tape, const Batch& batch, const Bundle& in) -> Bundle {
    const Variable qkv = qkv_proj(tape, attention_norm(tape, in.hidden));
    const auto third = [&](int64_t part) {
      return ops::Heads{qkv, config.num_heads, part * config.hidden_size};
    };
    const Variable attended =
        attention.SelfAttend(tape, batch, batch.tokens, third(0), third(1), third(2));
    const Variable x =
        o_proj.AddTo(tape, in.hidden, attended, attention_output_dropout.Mask(tape, batch.tokens));
    const Variable intermediate =
        ops::Activate(tape, activation, up_proj(tape, mlp_norm(tape, x)), config.activation);
    return {.hidden = down_proj.AddTo(tape, x, intermediate, mlp_dropout.Mask(tape, batch.tokens))};
  });
}

}  // namespace

Status BuildGpt2(ConfigReader& reader, Model& model) {
  HS_ASSIGN_OR_RETURN(const Gpt2Config config, ReadGpt2(reader));
  model.vocabulary = config.vocab_size;
  model.hidden_size = config.hidden_size;
  model.positions = config.positions;
  model.positions_key = "n_positions";
  model.config_json = reader.Export("GPT2LMHeadModel");
  model.layout = {.base_prefix = "transformer.", .stacks = {{"transformer.h.", "n_layer"}}};

  const nn::Embedding embed_tokens(model, "transformer.wte", config.vocab_size, config.hidden_size,
                                   config.init_std);
  const nn::Embedding embed_positions(model, "transformer.wpe", config.positions,
                                      config.hidden_size, config.init_std);
  const nn::Dropout dropout(model, "transformer.drop", config.embedding_dropout);
  model.AddSegment(
      "transformer.wte", [=](Tape& tape, const Batch& batch, const Bundle& /*in*/) -> Bundle {
        const Variable embedded = embed_tokens(tape, batch.tokens.ids);
        return {.hidden = dropout(tape, batch.tokens,
                                  embed_positions(tape, batch.tokens.positions, &embedded))};
      });

  for (int64_t layer = 0; layer < config.num_layers; ++layer) AddBlock(model, config, layer);

  const nn::Norm norm(model, "transformer.ln_f", config.hidden_size, config.epsilon);
  nn::AddHeadSegment(model, "lm_head", norm,
                     {model, "lm_head", embed_tokens, config.tied, config.init_std});
  return OkStatus();
}

}  // namespace halfstep
