// The parts of BERT, which its descendants share.
#pragma once

#include <string>

#include "worker/engine/models/config_reader.h"
#include "worker/engine/nn/post_norm.h"

namespace halfstep {

// As it is first given to ReadBert, it holds the defaults of the keys.
struct BertConfig {
  int64_t vocabulary = 30522;
  int64_t embedding_width = 0;  // 0 if there is no such key, and it is `width`.
  int64_t width = 768;
  int64_t layers = 12;
  int64_t heads = 12;
  int64_t inner = 3072;
  std::string activation_name = "gelu";
  double dropout = 0.1;
  double attention_dropout = 0.1;
  kernels::Nonlinearity activation{};
  double epsilon = 1e-12;
  double deviation = 0.02;
};

// The caller has read the keys that are its own.
StatusOr<BertConfig> ReadBert(ConfigReader& reader, BertConfig config, Model& model);

// Adds the first segment, and returns the words' table. `widening` names the layer that takes the
// embedding to the blocks' width, if there is one.
nn::Embedding AddBertEmbedding(Model& model, const BertConfig& config, const std::string& name,
                               const std::string& widening = "");

// A block's modules, after its own name.
struct BertBlockNames {
  const char* attention = ".attention.self";
  const char* mix = ".attention.output";  // Holds `dense` and `LayerNorm`.
  const char* up = ".intermediate.dense";
  const char* down = ".output.dense";
  const char* norm = ".output.LayerNorm";
};

struct BertBlock {
  nn::PostNormAttention attention;
  nn::PostNormFeedForward feed;

  BertBlock(Model& model, const BertConfig& config, const std::string& name,
            const BertBlockNames& names = {});
  void AddTo(Model& model, const std::string& segment) const;
};

// Adds the last segment. `transform` holds `dense` and `LayerNorm`.
void AddMaskedHead(Model& model, const BertConfig& config, const nn::Embedding& words,
                   const std::string& transform, const std::string& decoder,
                   const std::string& bias);

}  // namespace halfstep
