#pragma once

#include <memory>

#include "common/storage/folder.h"
#include "halfstep/v1/job_spec.pb.h"
#include "worker/engine/checkpoint/model_folder.h"
#include "worker/engine/models/architectures.h"
#include "worker/engine/parameters/weight_source.h"
#include "worker/tokenizer/codec.h"

namespace halfstep {

// Returns the choice of layers, trainable parameters and LoRA adapters in `model`.
ModelOptions OptionsOf(const v1::ModelSpec& model);

// A job's model, its tokenizer and the source of its first weights. No device memory is held.
struct ModelSource {
  // Where Open may read, and how it interprets a pretrained folder.
  struct Options {
    Sandbox sandbox;
    Path checkpoint;              // If set, supplies the first weights and the rules.
    int32_t rules = kModelRules;  // As TrainingState.model_rules.
  };

  // Builds the model of the resolved `spec`, and adds to `notes` what of a pretrained model is
  // missing, left over or new.
  static StatusOr<ModelSource> Open(const v1::JobSpec& spec, const Options& options,
                                    std::vector<std::string>& notes);

  std::unique_ptr<Model> model;
  WeightSource weights;
  std::string commit;  // Of a pretrained model from the Hugging Face cache.
  // The tokenizer, or why there is none. A model that reads only token files can do without one.
  StatusOr<std::shared_ptr<const text::Codec>> codec = Invalid("the model has no tokenizer");
  SmallFiles files;  // Copied into the export beside the weights.
};

}  // namespace halfstep
