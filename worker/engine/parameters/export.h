#pragma once

#include "halfstep/v1/job.pb.h"
#include "worker/engine/checkpoint/model_folder.h"
#include "worker/engine/parameters/weight_source.h"

namespace halfstep {

// Where an export's trained parameters are. Frozen ones always come from the source.
enum class Trained : uint8_t { kOnDevice, kInSource };

// Writes the adapters of `model` into `folder` for PEFT, with any other parameters that differ from
// the pretrained model's, and `files`. Returns every file's name and checksum.
StatusOr<std::vector<v1::ExportedFile>> ExportAdapter(Device& device, const Model& model,
                                                      const WeightSource& source, Trained trained,
                                                      DType dtype, const SmallFiles& files,
                                                      const Path& folder);

// Writes `model` into `folder` for `transformers`, a block at a time: its weights as `dtype` with
// each adapter merged in, a config.json, and `files`. Fails unless the frozen weights in `source`
// still have `frozen_fingerprint`. Returns every file's name and checksum.
StatusOr<std::vector<v1::ExportedFile>> ExportModel(Device& device, const Model& model,
                                                    const WeightSource& source, Trained trained,
                                                    uint64_t frozen_fingerprint, DType dtype,
                                                    SmallFiles files, const Path& folder);

}  // namespace halfstep
