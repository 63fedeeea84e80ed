// LoRA adapters as the PEFT library stores them: adapter_config.json and adapter_model.safetensors.
#pragma once

#include <map>

#include "worker/engine/checkpoint/model_folder.h"
#include "worker/engine/nn/model.h"

namespace halfstep {

// A stored adapter, for a job to go on training.
struct PeftAdapter {
  // Reads the adapter in `folder`. Any but plain LoRA is unsupported.
  static StatusOr<PeftAdapter> Read(const ModelFolder& folder);

  LoraOptions lora;
  // The stored name of each tensor, by the name of its parameter.
  std::map<std::string, std::string> stored_names;
  std::vector<std::string> whole_parameters;  // Those that it holds in full, beside A and B.
  bool copies_modules = false;  // PEFT gives those a module of their own, which ends any tie.
  StoredTensors tensors;
};

// Returns the name under which PEFT stores `parameter` of `model`.
std::string PeftNameOf(const Model& model, const Parameter& parameter);

// Returns the text of adapter_config.json for the adapters of `model`, which was loaded from the
// folder or hub name `base` at `commit`, if that is not empty.
std::string PeftConfigOf(const Model& model, const std::string& base, const std::string& commit);

}  // namespace halfstep
