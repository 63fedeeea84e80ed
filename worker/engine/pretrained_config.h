// The config of a pretrained folder under a job's overrides, and the folders that describe some
// other model than the one that would be trained.

#pragma once

#include <nlohmann/json.hpp>

#include "worker/engine/checkpoint/model_folder.h"
#include "worker/engine/nn/model.h"

namespace halfstep {

using ConfigJson = nlohmann::json;

// Returns a folder's `config` without the keys that Halfstep would read and `transformers` ignores.
nlohmann::json WithoutIgnoredKeys(nlohmann::json config);

// Returns `config` with `overrides` merged in. An override changes only what it names, also within
// a mapping, and null removes a key.
nlohmann::json OverrideConfig(nlohmann::json config, nlohmann::json overrides);

// Refuses a config whose `architectures` or `auto_map` has `transformers` load another model than
// `model`.
Status CheckArchitecture(const nlohmann::json& config, const Model& model);

// Refuses a `folder` whose files describe another model than `model`: a head for another task, PEFT
// adapters, or a tokenizer with code of its own. `overrides` may say that the head or the code is
// to be left out.
Status CheckFolderFits(const ModelFolder& folder, const StoredTensors& tensors,
                       const SmallFiles& files, const nlohmann::json& overrides, bool has_adapter,
                       const Model& model);

}  // namespace halfstep
