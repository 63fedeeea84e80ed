#pragma once

#include <memory>

#include "halfstep/v1/job_spec.pb.h"
#include "worker/io/model_folder.h"
#include "worker/models/architectures.h"
#include "worker/text/codec.h"
#include "worker/train/weight_source.h"

namespace halfstep {

ModelOptions OptionsOf(const v1::ModelSpec& model);

// A job's model with its tokenizer, and where its first weights are. It holds no device memory.
struct ModelSource {
  // `spec` is resolved. It adds to `notes` what of a pretrained model is missing or left over.
  static StatusOr<ModelSource> Open(const v1::JobSpec& spec, const Sandbox& sandbox,
                                    std::vector<std::string>& notes);

  // Takes the weights from a checkpoint of the job instead.
  Status UseCheckpoint(const v1::JobSpec& spec, const Sandbox& sandbox, const Path& checkpoint);

  std::unique_ptr<Model> model;
  WeightSource weights;
  // A model that only meets token files can do without one.
  StatusOr<std::shared_ptr<const text::Codec>> codec = Invalid("the model has no tokenizer");
  SmallFiles files;  // That go with it into the export.
};

}  // namespace halfstep
