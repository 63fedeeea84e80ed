#pragma once

#include <memory>

#include "common/storage/folder.h"
#include "halfstep/v1/job_spec.pb.h"
#include "worker/engine/checkpoint/model_folder.h"
#include "worker/engine/models/architectures.h"
#include "worker/engine/parameters/weight_source.h"
#include "worker/tokenizer/codec.h"

namespace halfstep {

ModelOptions OptionsOf(const v1::ModelSpec& model);

// A job's model with its tokenizer, and where its first weights are. It holds no device memory.
struct ModelSource {
  struct Options {
    Sandbox sandbox;
    Path checkpoint;              // If it is set, the first weights and the rules are its.
    int32_t rules = kModelRules;  // As TrainingState.model_rules.
  };

  // `spec` is resolved. It adds to `notes` what of a pretrained model is missing, left over or new.
  static StatusOr<ModelSource> Open(const v1::JobSpec& spec, const Options& options,
                                    std::vector<std::string>& notes);

  std::unique_ptr<Model> model;
  WeightSource weights;
  // A model that only meets token files can do without one.
  StatusOr<std::shared_ptr<const text::Codec>> codec = Invalid("the model has no tokenizer");
  SmallFiles files;  // That go with it into the export.
};

}  // namespace halfstep
