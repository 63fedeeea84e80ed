#pragma once

#include <memory>

#include "common/storage/folder.h"
#include "worker/data/corpus.h"
#include "worker/engine/generate/answers.h"
#include "worker/engine/model_source.h"
#include "worker/engine/train/trainer.h"

namespace halfstep {

// A job's model, data and optimizer state on one device. For the device's thread.
struct Workload {
  // Where Open may read, and where it reports its progress.
  struct Options {
    Sandbox sandbox;
    Path checkpoint;  // If set, supplies the first weights.
    int32_t model_rules = kModelRules;
    std::shared_ptr<LoadProgress> progress = std::make_shared<LoadProgress>();
  };

  // Opens and checks the model and the data of the resolved `spec`, with no device. Without
  // data.train, the tokens are random.
  static StatusOr<Workload> Open(const v1::JobSpec& spec, const Options& options);
  // Creates `store` and `trainer` on `device`, for the part of the state that `parallel` names. The
  // caller must then fill the masters.
  Status Allocate(Device& device, const v1::JobSpec& spec, const ParallelRank& parallel = {});
  // How many samples of `spec` make a pass on a device that `tokens_per_pass` keep busy.
  int64_t SamplesPerPass(const v1::JobSpec& spec, int64_t tokens_per_pass) const;
  // Fills in the sequence length and the micro-batch, if `spec` leaves them open, for such devices.
  void FitSpec(int64_t workers, int64_t tokens_per_pass, v1::JobSpec& spec) const;

  int32_t sequence_length = 0;
  // The tokens in a pack, or in a mean sample; 0 if all samples have one length.
  int64_t sample_tokens = 0;
  // Warnings for the user about the model and the data.
  std::vector<std::string> notes;
  bool data_rules_matter = false;  // As in Formed.
  Tally tally;                     // Of the training data.
  std::string commit;              // As in ModelSource.
  std::unique_ptr<Model> model;
  WeightSource weights;
  std::shared_ptr<const text::Codec> codec;  // Null if the job needs none.
  SmallFiles files;
  std::unique_ptr<Dataset> train;
  std::unique_ptr<Dataset> valid;    // Optional.
  SharedExamples valid_examples;     // The examples behind `valid`.
  std::optional<BeamOptions> beams;  // For a model that translates.
  std::optional<Prompts> prompts;
  std::unique_ptr<ParameterStore> store;
  std::unique_ptr<Trainer> trainer;
};

// Refuses the settings of translation for a model that does not translate.
Status CheckSettingsFit(const v1::JobSpec& spec, const Model& model);

}  // namespace halfstep
