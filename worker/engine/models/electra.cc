// ELECTRA's generator, as transformers' ElectraForMaskedLM: BERT with an embedding of its own
// width.

#include "worker/engine/models/architectures.h"
#include "worker/engine/models/bert.h"

namespace halfstep {

Status BuildElectra(ConfigReader& reader, Model& model) {
  reader.PassThrough(
      {"summary_activation", "summary_last_dropout", "summary_type", "summary_use_proj"});
  HS_ASSIGN_OR_RETURN(
      BertConfig config,
      ReadBert(reader, {.embedding_width = 128, .width = 256, .heads = 4, .inner = 1024}, model));
  model.config_json = reader.Export("ElectraForMaskedLM");
  model.layout = {.base_prefix = "electra.",
                  .stacks = {{"electra.encoder.layer.", "num_hidden_layers"}},
                  .carried = {"discriminator_predictions.*"}};

  const nn::Embedding words =
      AddBertEmbedding(model, config, "electra.embeddings",
                       config.embedding_width == config.width ? "" : "electra.embeddings_project");
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const std::string name = fmt::format("electra.encoder.layer.{}", layer);
    BertBlock(model, config, name).AddTo(model, name);
  }
  config.activation = kernels::Nonlinearity::kGeluErf;  // Whatever the blocks have.
  AddMaskedHead(model, config, words, "generator_predictions", "generator_lm_head",
                "generator_lm_head.bias");
  return OkStatus();
}

}  // namespace halfstep
