#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "coordinator/effects.h"
#include "coordinator/job/checkpoint_index.h"
#include "coordinator/training/timetable.h"

namespace halfstep::coordinator {

// The newest checkpoints that count towards checkpoint.average_last, newest first.
std::vector<int64_t> CheckpointsToAverage(const TrainingView& training,
                                          const CheckpointIndex& index);
// Whether the job has stopped early or its script asks for the best, and its result is an earlier
// checkpoint that scored best.
bool ExportsBest(const TrainingView& training, const CheckpointIndex& index);
// The checkpoints whose mean is the job's result. None if the result is its weights as they are.
std::vector<int64_t> SourcesOfExport(const TrainingView& training, const CheckpointIndex& index);

// Owns the export that a job has under way, and what is known of the model in the job's folder.
//
//   Idle -> Writing -> Committing -> Idle
//
// Invariant: weights that look broken never replace a model. They are scored first, since an
// attempt shows only whether the weights before it were sound, and none follows the last update.
class Exporter {
 public:
  enum class State : uint8_t {
    kIdle,
    kWriting,     // A worker writes the model into the staging area.
    kCommitting,  // The coordinator moves it into place.
  };
  // Why weights may not be exported.
  struct Refusal {
    Status why;
    bool broken = false;  // The weights are at fault, and not the validation data.
  };

  // Takes its part of a stored or a new record.
  explicit Exporter(const store::v1::JobRecord& record);
  // Overwrites its part of `record`.
  void WriteTo(store::v1::JobRecord& record) const;

  State state() const { return state_; }
  // Whether the job's folder has a model.
  bool has_model() const { return model_loss_.has_value(); }
  // Whether the weights of `step` have passed their check.
  bool Passed(int64_t step) const { return passed_ && passed_->step == step; }
  // Whether the last export that began is the one that ends the job.
  bool is_final() const { return is_final_; }
  // The checkpoint that a command named for that export, if one did.
  std::optional<int64_t> chosen_step() const;
  // Where that export is written.
  const Path& staging() const { return staging_; }

  // Notes whether the folder, which has just been read, has a model.
  void OnFolderRead(bool has_model);
  // Notes the loss of a model that has learnt nothing, as the engine gives it.
  void SetGuessingLoss(double loss) { guessing_loss_ = loss; }
  // Judges the weights of `step` by their `loss` on some training samples, and by whether their
  // validation loss is finite.
  std::optional<Refusal> Check(int64_t step, double loss, bool validation_is_finite);
  // Forgets the last check, since the weights are being given up.
  void ForgetCheck() { passed_.reset(); }

  // Begins an export, whose task is about to start. A script's export has a `source` to
  // record, and so has one from a chosen checkpoint.
  void Begin(Path staging, bool is_final, std::optional<v1::ExportSource> source = std::nullopt);
  // Gives up an export whose task was cut short. One that is being committed goes on.
  void CutShort();
  // Takes the list of files that the worker wrote. Returns the order to move them to `destination`.
  Commit BeginCommit(const worker::v1::Saved& saved, Path destination);
  // Ends the export. If it is `committed`, its model is now the folder's.
  void Finish(bool committed);

 private:
  struct PassedCheck {
    int64_t step = 0;
    double loss = 0;
  };

  State state_ = State::kIdle;
  std::optional<double> model_loss_;  // As JobRecord.exported_loss.
  std::vector<v1::ExportedFile> model_files_;
  std::vector<v1::ExportedFile> adapter_files_;
  std::optional<v1::ExportSource> model_source_;
  double guessing_loss_ = 0;
  std::optional<PassedCheck> passed_;
  Path staging_;
  bool is_final_ = false;
  std::vector<v1::ExportedFile> staged_files_;
  std::vector<v1::ExportedFile> staged_adapter_files_;
  std::optional<v1::ExportSource> staged_source_;
};

}  // namespace halfstep::coordinator
