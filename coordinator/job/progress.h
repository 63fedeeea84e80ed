#pragma once

#include <optional>
#include <string>
#include <vector>

#include "coordinator/job/weight_version.h"
#include "coordinator/training/step_judge.h"

namespace halfstep::coordinator {

// Owns where a job's training stands: the training state, and the record that travels with each
// verdict. Workers keep that record too, so that either side can tell the other after a crash.
//
//   Inactive -> Active, as a generation starts to form; and back when its replicas are given up
//
// Invariants: the record's weights are no later than the task at which it was written. While the
// training is active, the record is at its step.
class Progress {
 public:
  // `record` is empty for a new job. `submit_time` tells the job from one that had its id before.
  Progress(worker::v1::ProgressRecord record, const google::protobuf::Timestamp& submit_time);
  // An error that names the invariant, if one is broken.
  Status CheckInvariants() const;

  // What is stored, and sent to workers.
  const worker::v1::ProgressRecord& record() const { return record_; }
  // The steps that the current weights have had.
  int64_t step() const { return record_.state().step(); }
  // The current weights. The default if no replica is good, as after a rollback.
  WeightVersion weights() const { return WeightVersion::Of(record_.update().task()); }
  // Whether there is a training state to plan from.
  bool active() const { return training_.has_value(); }
  // While active: the training state, for the functions of coordinator/training.
  TrainingView View(const v1::JobSpec& spec) const {
    return {spec, training_->state, training_->length};
  }

  // Becomes active with the record's state, if it is not, since workers still hold those weights.
  void Continue(const v1::JobSpec& spec);
  // Becomes active with a `state` whose weights workers are about to load or to draw.
  void Restart(const v1::JobSpec& spec, store::v1::TrainingState state);
  // Names the weights that the FormTask `task` is to load.
  void ExpectLoad(const worker::v1::TaskId& task);
  // Becomes inactive, and leaves the record as it is.
  void Deactivate() { training_.reset(); }
  // Becomes inactive, and counts no replica as good.
  void ForgetWeights();
  // Writes the training state and the job's `time` into the record, as of the end of `task`.
  void Mark(const worker::v1::TaskId& task, const worker::v1::TimeRecord& time = {});

  // Whether a worker's record can be one that this job gave out, by its `generation` or earlier.
  bool IsGenuine(const worker::v1::ProgressRecord& theirs, int64_t generation) const;
  // Takes a worker's record that is ahead of the stored one.
  void Adopt(const worker::v1::ProgressRecord& theirs);

  // Checks the data and the model that a worker has loaded, and learns the training's length from
  // them. Adds to `notes` what the user should know of.
  Status UseInputs(const v1::JobSpec& spec, const worker::v1::Formed& formed,
                   std::vector<std::string>& notes);
  // Forgets which rank was suspected of a fault, since ranks have been dealt anew.
  void ForgetRanks();
  // Takes the verdict on an attempt. `lines` are its events, which the record keeps so that a crash
  // cannot lose them.
  void OnVerdict(const Judgement& judgement, std::vector<v1::Event> lines);
  // Notes a validation, and returns its line. `averaged` is as for RecordValidation.
  v1::ValidationEvent OnValidated(const v1::JobSpec& spec, Reports reports, int averaged);
  // Notes what a script has asked for after the current step.
  void OnRequested(Reports reports);
  // Notes that the current step has had its samples, or cannot have them.
  void OnSampled() { training_->state.set_sampled_step(training_->state.step()); }
  // Notes the digests on which the replicas agree: the first part's, and the other parts'.
  void OnCompared(std::optional<uint64_t> digest, const std::vector<uint64_t>& later_digests);

 private:
  struct Training {
    store::v1::TrainingState state;
    RunLength length;
    bool awaits_first_load = false;
  };

  void ClearWeights();

  worker::v1::ProgressRecord record_;
  std::optional<Training> training_;
};

}  // namespace halfstep::coordinator
