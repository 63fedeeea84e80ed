#pragma once

#include <nlohmann/json_fwd.hpp>

#include <memory>

#include "common/status.h"
#include "worker/engine/nn/model.h"

namespace halfstep {

class ConfigReader;

// ModelOptions holds what a job changes about the model that a config describes.
struct ModelOptions {
  std::vector<int64_t> layers;  // The blocks to keep, in this order; empty for all.
  // Globs over the names of the parameters to train. LoRA adapters are always trained. Without
  // globs and without adapters, every parameter is trained.
  std::vector<std::string> trainable;
  LoraOptions lora;  // The adapters to add.
};

// Builds the model that the Hugging Face `config` describes, changed by `options`, or returns an
// error that names the key at fault. The parameters have no device memory yet.
StatusOr<std::unique_ptr<Model>> BuildModel(const nlohmann::json& config,
                                            const ModelOptions& options = {});

// Fills the empty `model` with the AlbertForMaskedLM that `reader` describes.
Status BuildAlbert(ConfigReader& reader, Model& model);
// Fills the empty `model` with the BartForConditionalGeneration that `reader` describes.
Status BuildBart(ConfigReader& reader, Model& model);
// Fills the empty `model` with the BertForMaskedLM that `reader` describes.
Status BuildBert(ConfigReader& reader, Model& model);
// Fills the empty `model` with the ElectraForMaskedLM that `reader` describes.
Status BuildElectra(ConfigReader& reader, Model& model);
// Fills the empty `model` with the GPT2LMHeadModel that `reader` describes.
Status BuildGpt2(ConfigReader& reader, Model& model);
// Fills the empty `model` with the GPTNeoXForCausalLM that `reader` describes.
Status BuildGptNeox(ConfigReader& reader, Model& model);
// Fills the empty `model` with the LlamaForCausalLM that `reader` describes.
Status BuildLlama(ConfigReader& reader, Model& model);
// Fills the empty `model` with the MistralForCausalLM that `reader` describes.
Status BuildMistral(ConfigReader& reader, Model& model);
// Fills the empty `model` with the Qwen2ForCausalLM that `reader` describes.
Status BuildQwen2(ConfigReader& reader, Model& model);
// Fills the empty `model` with the Qwen3ForCausalLM that `reader` describes.
Status BuildQwen3(ConfigReader& reader, Model& model);

}  // namespace halfstep
