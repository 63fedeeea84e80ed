// ALBERT, as transformers' AlbertForMaskedLM: BERT with a narrow embedding, and one block for all
// layers.

#include "worker/engine/models/architectures.h"
#include "worker/engine/models/bert.h"

namespace halfstep {

Status BuildAlbert(ConfigReader& reader, Model& model) {
  reader.Require("num_hidden_groups", 1);
  reader.Require("inner_group_num", 1);
  // Only classifiers read the first, and transformers none of the others.
  reader.PassThrough({"classifier_dropout_prob", "down_scale_factor", "gap_size", "layers_to_keep",
                      "net_structure_type", "num_memory_blocks"});
  HS_ASSIGN_OR_RETURN(const BertConfig config, ReadBert(reader,
                                                        {.vocab_size = 30000,
                                                         .embedding_size = 128,
                                                         .hidden_size = 4096,
                                                         .num_heads = 64,
                                                         .intermediate_size = 16384,
                                                         .activation_name = "gelu_new",
                                                         .dropout = 0,
                                                         .attention_dropout = 0},
                                                        model));
  model.config_json = reader.Export("AlbertForMaskedLM");
  model.layout = {.base_prefix = "albert.", .carried = {"albert.pooler.*", "sop_classifier.*"}};

  const nn::Embedding embed_tokens = AddBertEmbedding(model, config, "albert.embeddings",
                                                      "albert.encoder.embedding_hidden_mapping_in");
  const BertBlock shared(
      model, config, "albert.encoder.albert_layer_groups.0.albert_layers.0",
      {".attention", ".attention", ".ffn", ".ffn_output", ".full_layer_layer_norm"});
  for (int64_t layer = 0; layer < config.num_layers; ++layer) {
    const std::string name = fmt::format("albert.encoder.{}", layer);
    BertBlock block = shared;
    block.attention.attention =
        shared.attention.attention.SharingWeights(model, name + ".attention");
    block.attention.dropout = {model, name + ".attention.output_dropout", config.dropout};
    block.mlp.dropout = {model, name, 0};
    if (layer > 0) {
      for (Parameter* parameter : model.segments()[1].parameters) model.Reuse(parameter);
      model.CountWork(model.segments()[1].work);
    }
    block.AddTo(model, name);
  }
  AddMaskedHead(model, config, embed_tokens, "predictions", "predictions.decoder",
                "predictions.bias");
  return OkStatus();
}

}  // namespace halfstep
