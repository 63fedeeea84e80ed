#pragma once

#include "worker/io/model_folder.h"
#include "worker/train/parameter_store.h"

namespace halfstep {

// Writes the model for `transformers`, a block at a time: the masters, the frozen weights as their
// source has them, each adapter merged into its weight, a config.json, and `files`.
Status ExportModel(Device& device, const Model& model, const ParameterStore& store, DType dtype,
                   SmallFiles files, const Path& folder);

}  // namespace halfstep
