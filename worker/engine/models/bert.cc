// BERT, as transformers' BertForMaskedLM.

#include "worker/engine/models/bert.h"

#include <optional>

#include "worker/engine/models/architectures.h"

namespace halfstep {

StatusOr<BertConfig> ReadBert(ConfigReader& reader, BertConfig config, Model& model) {
  model.objective = Objective::kMaskedToken;
  model.vocabulary = reader.Size("vocab_size", config.vocab_size, 1 << 24);
  model.positions = reader.Size(model.positions_key = "max_position_embeddings", 512, 1 << 24);
  model.token_types = reader.Size("type_vocab_size", 2, 1 << 16);
  config.hidden_size = model.hidden_size = reader.Size("hidden_size", config.hidden_size, 1 << 16);
  config.embedding_size = config.embedding_size == 0
                              ? config.hidden_size
                              : reader.Size("embedding_size", config.embedding_size, 1 << 16);
  config.num_layers = reader.Size("num_hidden_layers", config.num_layers, 1024);
  config.num_heads = reader.Size("num_attention_heads", config.num_heads, 1 << 16);
  reader.DivideAmong("num_attention_heads", "hidden_size");
  config.intermediate_size = reader.Size("intermediate_size", config.intermediate_size, 1 << 20);
  config.activation = reader.Activation("hidden_act", config.activation_name);
  config.dropout = reader.Probability("hidden_dropout_prob", config.dropout);
  config.attention_dropout =
      reader.Probability("attention_probs_dropout_prob", config.attention_dropout);
  config.epsilon = reader.Number("layer_norm_eps", config.epsilon, 1e-30, 1);
  config.init_std = reader.Number("initializer_range", config.init_std, 0, 1e4);
  reader.Require("position_embedding_type", "absolute");
  reader.Require("is_decoder", false);
  reader.Require("tie_word_embeddings", true);
  reader.PassThrough({"bos_token_id", "eos_token_id"});
  HS_RETURN_IF_ERROR(reader.Finish());
  return config;
}

nn::Embedding AddBertEmbedding(Model& model, const BertConfig& config, const std::string& name,
                               const std::string& projection) {
  const auto table = [&](const char* part, int64_t entries) {
    return nn::Embedding(model, name + part, entries, config.embedding_size, config.init_std);
  };
  const nn::Embedding embed_tokens = table(".word_embeddings", model.vocabulary);
  const nn::Embedding types = table(".token_type_embeddings", model.token_types);
  const nn::Embedding embed_positions = table(".position_embeddings", model.positions);
  const nn::Norm norm(model, name + ".LayerNorm", config.embedding_size, config.epsilon);
  const nn::Dropout dropout(model, name + ".dropout", config.dropout);
  std::optional<nn::Linear> project;
  if (!projection.empty())
    project.emplace(model, projection, nn::Linear::Shape{config.embedding_size, config.hidden_size},
                    config.init_std);
  const std::string_view projection_name = model.Name(projection);

  model.AddSegment(name, [=](Tape& tape, const Batch& batch, const Bundle& /*in*/) -> Bundle {
    const Variable embedded = embed_tokens(tape, batch.tokens.ids);
    const Variable typed = types(tape, batch.types, &embedded);
    const Variable sum = embed_positions(tape, batch.tokens.positions, &typed);
    if (!project) return {.hidden = dropout(tape, batch.tokens, norm.ToResidual(tape, sum))};
    const Variable projected = (*project)(tape, dropout(tape, batch.tokens, norm(tape, sum)));
    return {.hidden = ops::Convert(tape, projection_name, projected, tape.recipe().stream)};
  });
  return embed_tokens;
}

BertBlock::BertBlock(Model& model, const BertConfig& config, const std::string& name,
                     const BertBlockNames& names)
    : attention{model.Name(name + names.attention),
                {model,
                 name + names.attention,
                 {.hidden_size = config.hidden_size,
                  .num_heads = config.num_heads,
                  .num_key_value_heads = config.num_heads,
                  .projection_names = {".query", ".key", ".value"}},
                 {.head_dim = config.hidden_size / config.num_heads,
                  .dropout = config.attention_dropout},
                 config.init_std},
                {model,
                 name + names.attention_output + ".dense",
                 {config.hidden_size, config.hidden_size},
                 config.init_std},
                {model, name + names.attention_output + ".output_dropout", config.dropout},
                {model, name + names.attention_output + ".LayerNorm", config.hidden_size,
                 config.epsilon}},
      mlp{model.Name(name + ".activation"),
          {model,
           name + names.up_proj,
           {config.hidden_size, config.intermediate_size},
           config.init_std},
          config.activation,
          {model, name, 0},
          {model,
           name + names.down_proj,
           {config.intermediate_size, config.hidden_size},
           config.init_std},
          {model, name + ".output.dropout", config.dropout},
          {model, name + names.norm, config.hidden_size, config.epsilon}} {}

void BertBlock::AddTo(Model& model, const std::string& segment) const {
  model.AddSegment(segment, [*this](Tape& tape, const Batch& batch, const Bundle& in) -> Bundle {
    return {.hidden = mlp(tape, batch.tokens,
                          attention.SelfAttend(tape, batch, batch.tokens, in.hidden))};
  });
}

void AddMaskedHead(Model& model, const BertConfig& config, const nn::Embedding& embed_tokens,
                   const std::string& transform, const std::string& decoder,
                   const std::string& bias) {
  const nn::Linear dense(model, transform + ".dense", {config.hidden_size, config.embedding_size},
                         config.init_std);
  const std::string_view name = model.Name(transform);
  const nn::Norm norm(model, transform + ".LayerNorm", config.embedding_size, config.epsilon);
  const nn::LmHead head(model, decoder, embed_tokens, /*tied=*/true, 0,
                        &model.Declare(bias, {model.vocabulary}, {}));
  if (bias != decoder + ".bias") model.layout.aliases[bias] = {decoder + ".bias"};
  // An encoder alone, or with another head, may still be trained.
  model.layout.optional = {transform + ".*", bias};
  model.AddSegment(decoder, [=](Tape& tape, const Batch& batch, const Bundle& in) {
    const Variable picked = nn::ToActivationType(tape, name, head.Pick(tape, batch, in.hidden));
    return head(tape, batch,
                norm(tape, ops::Activate(tape, name, dense(tape, picked), config.activation)));
  });
}

Status BuildBert(ConfigReader& reader, Model& model) {
  // transformers reads none of these.
  reader.PassThrough({"directionality", "pooler_fc_size", "pooler_num_attention_heads",
                      "pooler_num_fc_layers", "pooler_size_per_head", "pooler_type"});
  HS_ASSIGN_OR_RETURN(const BertConfig config, ReadBert(reader, {}, model));
  model.config_json = reader.Export("BertForMaskedLM");
  model.layout = {.base_prefix = "bert.",
                  .stacks = {{"bert.encoder.layer.", "num_hidden_layers"}},
                  .carried = {"bert.pooler.*", "cls.seq_relationship.*"}};
  const nn::Embedding embed_tokens = AddBertEmbedding(model, config, "bert.embeddings");
  for (int64_t layer = 0; layer < config.num_layers; ++layer) {
    const std::string name = fmt::format("bert.encoder.layer.{}", layer);
    BertBlock(model, config, name).AddTo(model, name);
  }
  AddMaskedHead(model, config, embed_tokens, "cls.predictions.transform", "cls.predictions.decoder",
                "cls.predictions.bias");
  return OkStatus();
}

}  // namespace halfstep
