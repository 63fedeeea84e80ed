// The encoder-decoder Transformer, as transformers' BartForConditionalGeneration.

#include <cmath>
#include <optional>

#include "worker/engine/models/architectures.h"
#include "worker/engine/models/config_reader.h"
#include "worker/engine/nn/post_norm.h"

namespace halfstep {
namespace {

constexpr double kBartEpsilon = 1e-5;
constexpr int64_t kFirstPositionRow = 2;

// The encoder or the decoder.
struct Side {
  std::string name;
  bool is_decoder;
  int64_t num_layers;
  int64_t num_heads;
  int64_t intermediate_size;
};

struct BartConfig {
  int64_t hidden_size;
  Side encoder;
  Side decoder;
  kernels::Nonlinearity activation;
  double dropout;
  double attention_dropout;
  double activation_dropout;
  double init_std;
  bool scale_embedding;
};

Side ReadSide(ConfigReader& reader, const std::string& side) {
  Side read{"model." + side, side == "decoder", reader.Size(side + "_layers", 12, 1024),
            reader.Size(side + "_attention_heads", 16, 1 << 16),
            reader.Size(side + "_ffn_dim", 4096, 1 << 20)};
  reader.DivideAmong(side + "_attention_heads", "d_model");
  reader.Require(side + "_layerdrop", 0);
  return read;
}

StatusOr<BartConfig> ReadBart(ConfigReader& reader, Model& model) {
  reader.Alias("hidden_size", "d_model");
  reader.Remove("num_hidden_layers");  // A copy of encoder_layers.
  BartConfig config{};
  model.vocabulary = reader.Size("vocab_size", 50265, 1 << 24);
  model.positions = reader.Size(model.positions_key = "max_position_embeddings", 1024, 1 << 24);
  config.hidden_size = model.hidden_size = reader.Size("d_model", 1024, 1 << 16);
  config.encoder = ReadSide(reader, "encoder");
  config.decoder = ReadSide(reader, "decoder");
  config.activation = reader.Activation("activation_function", "gelu");
  config.dropout = reader.Probability("dropout", 0.1);
  config.attention_dropout = reader.Probability("attention_dropout", 0);
  config.activation_dropout = reader.Probability("activation_dropout", 0);
  config.init_std = reader.Number("init_std", 0.02, 0, 1e4);
  config.scale_embedding = reader.Flag("scale_embedding", false);
  reader.TokenId("bos_token_id", 0, model.vocabulary);
  reader.TokenId("eos_token_id", 2, model.vocabulary);
  reader.TokenId("decoder_start_token_id", 2, model.vocabulary);
  for (const char* key : {"is_encoder_decoder", "normalize_embedding", "tie_word_embeddings"})
    reader.Require(key, true);
  for (const char* key : {"add_bias_logits", "add_final_layer_norm", "is_decoder",
                          "normalize_before", "static_position_embeddings"})
    reader.Require(key, false);
  reader.Require("extra_pos_embeddings", kFirstPositionRow);
  reader.PassThrough({"classif_dropout", "force_bos_token_to_be_generated"});
  HS_RETURN_IF_ERROR(reader.Finish());
  return config;
}

void AddEmbedding(Model& model, const BartConfig& config, const Side& side,
                  const nn::Embedding& embed_tokens) {
  const nn::Embedding embed_positions(model, side.name + ".embed_positions", model.positions,
                                      config.hidden_size, config.init_std, kFirstPositionRow);
  const nn::Norm norm(model, side.name + ".layernorm_embedding", config.hidden_size, kBartEpsilon);
  const nn::Dropout dropout(model, side.name + ".dropout", config.dropout);
  const std::string_view name = model.Name(side.name + ".embed_tokens");
  const auto scale = static_cast<float>(config.scale_embedding ? std::sqrt(config.hidden_size) : 1);
  model.AddSegment(
      std::string(name), [=](Tape& tape, const Batch& batch, const Bundle& in) -> Bundle {
        const Tokens& tokens = side.is_decoder ? batch.tokens : batch.source;
        const Variable embedded =
            ops::Convert(tape, name, embed_tokens(tape, tokens.ids), tape.recipe().stream, scale);
        return {.hidden = dropout(
                    tape, tokens,
                    norm.ToResidual(tape, embed_positions(tape, tokens.positions, &embedded))),
                .memory = in.memory};
      });
}

void AddBlock(Model& model, const BartConfig& config, const Side& side, int64_t layer) {
  const std::string name = fmt::format("{}.layers.{}", side.name, layer);
  const auto linear = [&](const std::string& part, int64_t in, int64_t out) {
    return nn::Linear(model, name + part, {in, out}, config.init_std);
  };
  const auto attention = [&](const std::string& part, bool causal) -> nn::PostNormAttention {
    return {model.Name(name + part),
            {model,
             name + part,
             {config.hidden_size, side.num_heads, side.num_heads},
             {.head_dim = config.hidden_size / side.num_heads,
              .causal = causal,
              .dropout = config.attention_dropout},
             config.init_std},
            linear(part + ".out_proj", config.hidden_size, config.hidden_size),
            {model, name + part + ".out_dropout", config.dropout},
            {model, name + part + "_layer_norm", config.hidden_size, kBartEpsilon}};
  };
  const nn::PostNormAttention self_attention = attention(".self_attn", side.is_decoder);
  const std::optional<nn::PostNormAttention> cross_attention =
      side.is_decoder ? std::optional(attention(".encoder_attn", false)) : std::nullopt;
  const nn::PostNormMlp mlp{model.Name(name + ".activation_fn"),
                            linear(".fc1", config.hidden_size, side.intermediate_size),
                            config.activation,
                            {model, name + ".activation_dropout", config.activation_dropout},
                            linear(".fc2", side.intermediate_size, config.hidden_size),
                            {model, name + ".dropout", config.dropout},
                            {model, name + ".final_layer_norm", config.hidden_size, kBartEpsilon}};
  const bool ends_encoder = !side.is_decoder && layer + 1 == side.num_layers;

  model.AddSegment(name, [=](Tape& tape, const Batch& batch, const Bundle& in) -> Bundle {
    const Tokens& tokens = cross_attention ? batch.tokens : batch.source;
    Variable x = self_attention.SelfAttend(tape, batch, tokens, in.hidden);
    if (cross_attention) x = cross_attention->CrossAttend(tape, batch, x, in.memory);
    x = mlp(tape, tokens, x);
    if (ends_encoder) x = nn::ToActivationType(tape, mlp.name, x);
    return {.hidden = x, .memory = ends_encoder ? x : in.memory};
  });
}

}  // namespace

Status BuildBart(ConfigReader& reader, Model& model) {
  HS_ASSIGN_OR_RETURN(const BartConfig config, ReadBart(reader, model));
  model.objective = Objective::kTranslation;
  model.config_json = reader.Export("BartForConditionalGeneration");
  model.layout = {
      .base_prefix = "model.",
      .stacks = {{"model.encoder.layers.", "encoder_layers"},
                 {"model.decoder.layers.", "decoder_layers"}},
      .aliases = {{"model.shared.weight",
                   {"model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight"}}},
      .optional = {"final_logits_bias"}};

  const nn::Embedding embed_tokens(model, "model.shared", model.vocabulary, config.hidden_size,
                                   config.init_std);
  for (const Side& side : {config.encoder, config.decoder}) {
    if (side.is_decoder) model.EndEncoder();
    if (side.is_decoder) model.Reuse(embed_tokens.weight());
    AddEmbedding(model, config, side, embed_tokens);
    for (int64_t layer = 0; layer < side.num_layers; ++layer) AddBlock(model, config, side, layer);
  }
  Parameter& bias = model.Declare("final_logits_bias", {1, model.vocabulary}, {});
  bias.frozen = true;  // A buffer, in PyTorch.
  const nn::LmHead head(model, "lm_head", embed_tokens, /*tied=*/true, 0, &bias);
  model.AddSegment("lm_head", [=](Tape& tape, const Batch& batch, const Bundle& in) {
    return head(tape, batch,
                nn::ToActivationType(tape, "lm_head", head.Pick(tape, batch, in.hidden)));
  });
  return OkStatus();
}

}  // namespace halfstep
