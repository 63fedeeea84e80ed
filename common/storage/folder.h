// The layout of a job's folder, and the manifest in each of its checkpoints.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "common/files.h"
#include "halfstep/store/v1/checkpoint.pb.h"

namespace halfstep {

// Only names paths; it touches no file.
struct JobFolder {
  Path root;

  Path history() const { return root / "history.jsonl"; }
  Path model() const { return root / "model"; }
  Path tensorboard() const { return root / "tensorboard"; }
  Path hypotheses() const { return root / "hypotheses"; }
  // The translations of the validation data.
  Path hypotheses(int64_t step, bool averaged) const {
    return hypotheses() / fmt::format("step-{}{}.txt", step, averaged ? "-averaged" : "");
  }
  Path checkpoints() const { return root / "checkpoints"; }
  Path checkpoint(int64_t step) const { return checkpoints() / fmt::format("step-{}", step); }
  // Where a checkpoint that cannot be loaded is set aside.
  Path damaged(int64_t step) const { return checkpoints() / fmt::format("damaged-step-{}", step); }
  // Where one is set aside when the job goes back to an earlier step, or its weights look broken.
  Path undone(int64_t step) const { return checkpoints() / fmt::format("undone-step-{}", step); }
  // Where a folder goes to be deleted.
  Path trash() const { return root / ".trash"; }
  // What is under here is unfinished, and may be deleted whenever the job has no workers.
  Path staging() const { return root / ".staging"; }
  // Named by generation, so that a worker of an earlier one cannot write into a later one's files.
  Path staging(int64_t generation, int64_t sequence) const {
    return staging() / fmt::format("{}-{}", generation, sequence);
  }

  // All that the job writes. The folder may hold other things too.
  std::vector<Path> entries() const {
    return {history(), model(), tensorboard(), hypotheses(), checkpoints(), staging(), trash()};
  }

  // The step of a folder in checkpoints(), if it is a checkpoint's.
  static std::optional<int64_t> StepOf(std::string_view name);
};

inline constexpr int kCheckpointFormatVersion = 3;
// For TrainingState. Raise the first with any change to the tokens that a file gives or to a
// schedule's rates, and the second with any change to the model that a pretrained folder gives.
inline constexpr int kDataRules = 1;
inline constexpr int kModelRules = 1;

// Whether a job could have come to this state.
bool IsSound(const store::v1::TrainingState& state);
// Gives the spec the defaults of keys that came after it was written. Returns the fault, if the
// manifest's values could not have come from a job.
Status CheckManifest(store::v1::Manifest& manifest);

// kDataLoss if it is missing or damaged; kFailedPrecondition if a later release wrote it.
StatusOr<store::v1::Manifest> ReadManifest(const Path& checkpoint);
// Adds the manifest's own checksum.
Status WriteManifest(const Path& checkpoint, const store::v1::Manifest& manifest);

// Refuses a folder in which a new job would delete, rename or overwrite files that no job wrote.
Status CheckFolderIsFree(const JobFolder& folder);

}  // namespace halfstep
