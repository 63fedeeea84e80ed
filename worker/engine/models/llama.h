// Llama, and what other models that are built like it may change.
#pragma once

#include "worker/engine/models/config_reader.h"
#include "worker/engine/nn/model.h"

namespace halfstep {

struct LlamaVariant {
  std::string architecture;  // transformers' class.
  // The defaults of keys.
  int64_t vocabulary = 0;
  int64_t positions = 0;
  int64_t inner = 0;
  // Which linear layers have a bias.
  bool biased_qkv = false;
  bool biased_mix = false;
  bool biased_mlp = false;
};

// The caller has read the keys that are the variant's own.
Status BuildLlamaVariant(ConfigReader& reader, const LlamaVariant& variant, Model& model);

}  // namespace halfstep
