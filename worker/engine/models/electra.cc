// ELECTRA's generator, as transformers' ElectraForMaskedLM: BERT with an embedding of its own
// size.

#include "worker/engine/models/architectures.h"
#include "worker/engine/models/bert.h"

namespace halfstep {

Status BuildElectra(ConfigReader& reader, Model& model) {
  reader.PassThrough(
      {"summary_activation", "summary_last_dropout", "summary_type", "summary_use_proj"});
  HS_ASSIGN_OR_RETURN(
      BertConfig config,
      ReadBert(
          reader,
          {.embedding_size = 128, .hidden_size = 256, .num_heads = 4, .intermediate_size = 1024},
          model));
  model.config_json = reader.Export("ElectraForMaskedLM");
  model.layout = {.base_prefix = "electra.",
                  .stacks = {{"electra.encoder.layer.", "num_hidden_layers"}},
                  .carried = {"discriminator_predictions.*"}};

  const nn::Embedding embed_tokens = AddBertEmbedding(
      model, config, "electra.embeddings",
      config.embedding_size == config.hidden_size ? "" : "electra.embeddings_project");
  for (int64_t layer = 0; layer < config.num_layers; ++layer) {
    const std::string name = fmt::format("electra.encoder.layer.{}", layer);
    BertBlock(model, config, name).AddTo(model, name);
  }
  config.activation = kernels::Nonlinearity::kGeluErf;  // Whatever the blocks have.
  AddMaskedHead(model, config, embed_tokens, "generator_predictions", "generator_lm_head",
                "generator_lm_head.bias");
  return OkStatus();
}

}  // namespace halfstep
