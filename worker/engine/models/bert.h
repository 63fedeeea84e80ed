// The parts of BERT, which ALBERT and ELECTRA share.
#pragma once

#include <string>

#include "worker/engine/models/config_reader.h"
#include "worker/engine/nn/post_norm.h"

namespace halfstep {

// A BertConfig holds the values of config.json's keys. The initial values are BERT's defaults.
struct BertConfig {
  int64_t vocab_size = 30522;
  int64_t embedding_size = 0;  // As a default, 0 means that the model has no such key.
  int64_t hidden_size = 768;
  int64_t num_layers = 12;
  int64_t num_heads = 12;
  int64_t intermediate_size = 3072;
  std::string activation_name = "gelu";  // The default of hidden_act.
  double dropout = 0.1;                  // hidden_dropout_prob
  double attention_dropout = 0.1;        // attention_probs_dropout_prob
  kernels::Nonlinearity activation{};    // The function that hidden_act names.
  double epsilon = 1e-12;                // layer_norm_eps
  double init_std = 0.02;                // initializer_range
};

// Reads the keys that BERT's family shares, with the values in `config` as their defaults, and sets
// the sizes and the objective of `model`. The caller must first read the keys of its own model,
// because ReadBert refuses any key that is still unread.
StatusOr<BertConfig> ReadBert(ConfigReader& reader, BertConfig config, Model& model);

// Adds the first segment of `model` under `name`, and returns the token embedding. `projection`
// names the linear layer from embedding_size to hidden_size, or is empty if there is none.
nn::Embedding AddBertEmbedding(Model& model, const BertConfig& config, const std::string& name,
                               const std::string& projection = "");

// BertBlockNames holds what follows a block's name in the names of the block's modules.
struct BertBlockNames {
  const char* attention = ".attention.self";           // Holds `query`, `key` and `value`.
  const char* attention_output = ".attention.output";  // Holds `dense` and `LayerNorm`.
  const char* up_proj = ".intermediate.dense";
  const char* down_proj = ".output.dense";
  const char* norm = ".output.LayerNorm";
};

// A BertBlock is one encoder layer: self-attention and then an MLP.
struct BertBlock {
  nn::PostNormAttention attention;
  nn::PostNormMlp mlp;

  // Declares the parameters of the block `name` in `model`, under the module names in `names`.
  BertBlock(Model& model, const BertConfig& config, const std::string& name,
            const BertBlockNames& names = {});
  // Adds a segment that runs a copy of this block to `model`, under the name `segment`.
  void AddTo(Model& model, const std::string& segment) const;
};

// Adds the last segment of `model`: a masked-language head that is tied to `embed_tokens`.
// `transform` names the module that holds `dense` and `LayerNorm`, `decoder` the layer that gives
// the logits, and `bias` the parameter that is added to the logits.
void AddMaskedHead(Model& model, const BertConfig& config, const nn::Embedding& embed_tokens,
                   const std::string& transform, const std::string& decoder,
                   const std::string& bias);

}  // namespace halfstep
