#pragma once

#include "halfstep/v1/job.pb.h"
#include "worker/engine/checkpoint/model_folder.h"
#include "worker/engine/parameters/weight_source.h"

namespace halfstep {

// Where an export's trained parameters are. Frozen ones always come from the source.
enum class Trained : uint8_t { kOnDevice, kInSource };

// Writes the model for `transformers`, a block at a time: its weights with each adapter merged in,
// a config.json, and `files`. It fails unless the source's frozen weights still have the
// fingerprint that they trained with. Returns the files beside the weights.
StatusOr<std::vector<v1::ExportedFile>> ExportModel(Device& device, const Model& model,
                                                    const WeightSource& source, Trained trained,
                                                    uint64_t frozen_fingerprint, DType dtype,
                                                    SmallFiles files, const Path& folder);

}  // namespace halfstep
