// BERT, as transformers' BertForMaskedLM.

#include "worker/engine/models/bert.h"

#include <optional>

#include "worker/engine/models/architectures.h"

namespace halfstep {

StatusOr<BertConfig> ReadBert(ConfigReader& reader, BertConfig config, Model& model) {
  model.objective = Objective::kMaskedToken;
  model.vocabulary = reader.Size("vocab_size", config.vocabulary, 1 << 24);
  model.positions = reader.Size(model.positions_key = "max_position_embeddings", 512, 1 << 24);
  model.token_types = reader.Size("type_vocab_size", 2, 1 << 16);
  config.width = model.width = reader.Size("hidden_size", config.width, 1 << 16);
  config.embedding_width = config.embedding_width == 0
                               ? config.width
                               : reader.Size("embedding_size", config.embedding_width, 1 << 16);
  config.layers = reader.Size("num_hidden_layers", config.layers, 1024);
  config.heads = reader.Size("num_attention_heads", config.heads, 1 << 16);
  reader.DivideAmong("num_attention_heads", "hidden_size");
  config.inner = reader.Size("intermediate_size", config.inner, 1 << 20);
  config.activation = reader.Activation("hidden_act", config.activation_name);
  config.dropout = reader.Probability("hidden_dropout_prob", config.dropout);
  config.attention_dropout =
      reader.Probability("attention_probs_dropout_prob", config.attention_dropout);
  config.epsilon = reader.Number("layer_norm_eps", config.epsilon, 1e-30, 1);
  config.deviation = reader.Number("initializer_range", config.deviation, 0, 1e4);
  reader.Require("position_embedding_type", "absolute");
  reader.Require("is_decoder", false);
  reader.Require("tie_word_embeddings", true);
  reader.PassThrough({"bos_token_id", "eos_token_id"});
  HS_RETURN_IF_ERROR(reader.Finish());
  return config;
}

nn::Embedding AddBertEmbedding(Model& model, const BertConfig& config, const std::string& name,
                               const std::string& widening) {
  const auto table = [&](const char* part, int64_t entries) {
    return nn::Embedding(model, name + part, entries, config.embedding_width, config.deviation);
  };
  const nn::Embedding words = table(".word_embeddings", model.vocabulary);
  const nn::Embedding types = table(".token_type_embeddings", model.token_types);
  const nn::Embedding places = table(".position_embeddings", model.positions);
  const nn::Norm norm(model, name + ".LayerNorm", config.embedding_width, config.epsilon);
  const nn::Dropout dropout(model, name + ".dropout", config.dropout);
  std::optional<nn::Linear> widen;
  if (!widening.empty())
    widen.emplace(model, widening, nn::Linear::Shape{config.embedding_width, config.width},
                  config.deviation);
  const std::string_view widened = model.Name(widening);

  model.AddSegment(name, [=](Tape& tape, const Batch& batch, const Bundle& /*in*/) -> Bundle {
    const Variable word = words(tape, batch.tokens.ids);
    const Variable typed = types(tape, batch.types, &word);
    const Variable sum = places(tape, batch.tokens.positions, &typed);
    if (!widen) return {.hidden = dropout(tape, batch.tokens, norm.Stream(tape, sum))};
    const Variable wide = (*widen)(tape, dropout(tape, batch.tokens, norm(tape, sum)));
    return {.hidden = ops::Convert(tape, widened, wide, tape.recipe().stream)};
  });
  return words;
}

BertBlock::BertBlock(Model& model, const BertConfig& config, const std::string& name,
                     const BertBlockNames& names)
    : attention{model.Name(name + names.attention),
                {model,
                 name + names.attention,
                 {.width = config.width,
                  .heads = config.heads,
                  .key_heads = config.heads,
                  .parts = {".query", ".key", ".value"}},
                 {.head_size = config.width / config.heads, .dropout = config.attention_dropout},
                 config.deviation},
                {model,
                 name + names.mix + ".dense",
                 {config.width, config.width},
                 config.deviation},
                {model, name + names.mix + ".output_dropout", config.dropout},
                {model, name + names.mix + ".LayerNorm", config.width, config.epsilon}},
      feed{model.Name(name + ".activation"),
           {model, name + names.up, {config.width, config.inner}, config.deviation},
           config.activation,
           {model, name, 0},
           {model, name + names.down, {config.inner, config.width}, config.deviation},
           {model, name + ".output.dropout", config.dropout},
           {model, name + names.norm, config.width, config.epsilon}} {}

void BertBlock::AddTo(Model& model, const std::string& segment) const {
  model.AddSegment(segment, [*this](Tape& tape, const Batch& batch, const Bundle& in) -> Bundle {
    return {.hidden =
                feed(tape, batch.tokens, attention.Within(tape, batch, batch.tokens, in.hidden))};
  });
}

void AddMaskedHead(Model& model, const BertConfig& config, const nn::Embedding& words,
                   const std::string& transform, const std::string& decoder,
                   const std::string& bias) {
  const nn::Linear dense(model, transform + ".dense", {config.width, config.embedding_width},
                         config.deviation);
  const std::string_view name = model.Name(transform);
  const nn::Norm norm(model, transform + ".LayerNorm", config.embedding_width, config.epsilon);
  const nn::Head head(model, decoder, words, /*tied=*/true, 0,
                      &model.Declare(bias, {model.vocabulary}, {}));
  if (bias != decoder + ".bias") model.layout.aliases[bias] = {decoder + ".bias"};
  // An encoder alone, or with another head, may still be trained.
  model.layout.optional = {transform + ".*", bias};
  model.AddSegment(decoder, [=](Tape& tape, const Batch& batch, const Bundle& in) {
    const Variable picked = nn::Narrow(tape, name, head.Pick(tape, batch, in.hidden));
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
  const nn::Embedding words = AddBertEmbedding(model, config, "bert.embeddings");
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const std::string name = fmt::format("bert.encoder.layer.{}", layer);
    BertBlock(model, config, name).AddTo(model, name);
  }
  AddMaskedHead(model, config, words, "cls.predictions.transform", "cls.predictions.decoder",
                "cls.predictions.bias");
  return OkStatus();
}

}  // namespace halfstep
