#pragma once

#include <nlohmann/json_fwd.hpp>

#include <memory>

#include "common/status.h"
#include "worker/engine/nn/model.h"

namespace halfstep {

class ConfigReader;

// What a job changes about the model that a config describes.
struct ModelOptions {
  std::vector<int64_t> layers;  // The blocks to keep, in this order; none for all.
  // Globs over the parameters' names. With none, all are trained, or else only the adapters.
  std::vector<std::string> trainable;
  LoraOptions lora;
};

// The model that a Hugging Face config describes. Its parameters have no memory yet.
StatusOr<std::unique_ptr<Model>> BuildModel(const nlohmann::json& config,
                                            const ModelOptions& options = {});

// One for each `model_type`, each in a file of its own.
Status BuildAlbert(ConfigReader& reader, Model& model);
Status BuildBart(ConfigReader& reader, Model& model);
Status BuildBert(ConfigReader& reader, Model& model);
Status BuildElectra(ConfigReader& reader, Model& model);
Status BuildGpt2(ConfigReader& reader, Model& model);
Status BuildGptNeox(ConfigReader& reader, Model& model);
Status BuildLlama(ConfigReader& reader, Model& model);
Status BuildQwen2(ConfigReader& reader, Model& model);

}  // namespace halfstep
