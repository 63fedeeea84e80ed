// The layout of a job's folder, and the manifest in each of its checkpoints.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "common/files.h"
#include "halfstep/store/v1/checkpoint.pb.h"

namespace halfstep {

// Names the paths in the job folder `root`, without touching any file.
struct JobFolder {
  Path root;

  Path history() const { return root / "history.jsonl"; }
  Path model() const { return root / "model"; }
  Path adapter() const { return root / "adapter"; }
  Path tensorboard() const { return root / "tensorboard"; }
  Path hypotheses() const { return root / "hypotheses"; }
  // Returns the file for the translations of the validation data at `step`.
  Path hypotheses(int64_t step, bool averaged) const {
    return hypotheses() / fmt::format("step-{}{}.txt", step, averaged ? "-averaged" : "");
  }
  Path checkpoints() const { return root / "checkpoints"; }
  Path checkpoint(int64_t step) const { return checkpoints() / fmt::format("step-{}", step); }
  // Returns where the checkpoint of `step` is set aside if it cannot be loaded.
  Path damaged(int64_t step) const { return checkpoints() / fmt::format("damaged-step-{}", step); }
  // Returns where the checkpoint of `step` is set aside when the job goes back to an earlier step,
  // or its weights look broken.
  Path undone(int64_t step) const { return checkpoints() / fmt::format("undone-step-{}", step); }
  // Returns the folder of the job's copies of what it reads from remotes.
  Path remote_inputs() const { return root / "remote-inputs"; }
  // Returns the file that says what the job last knew of its archive.
  Path archive_mark() const { return root / ".archive.json"; }
  // Returns the folders of what is on its way to the archive, and on its way back.
  Path archiving() const { return root / ".archiving"; }
  Path restoring() const { return root / ".restoring"; }
  // Returns where a folder is moved to be deleted.
  Path trash() const { return root / ".trash"; }
  // Returns the folder of unfinished files, which may be deleted whenever the job has no workers.
  Path staging() const { return root / ".staging"; }
  // Returns the staging folder of write number `sequence`. The name includes `generation`, so that
  // a worker of an earlier generation cannot write into a later one's files.
  Path staging(int64_t generation, int64_t sequence) const {
    return staging() / fmt::format("{}-{}", generation, sequence);
  }

  // Returns all the paths that the job writes. The folder may hold other things too.
  std::vector<Path> entries() const {
    return {history(), model(), adapter(),       tensorboard(),  hypotheses(), checkpoints(),
            staging(), trash(), remote_inputs(), archive_mark(), archiving(),  restoring()};
  }

  // Returns the step of the folder `name` in checkpoints(), or nullopt if `name` is not a
  // checkpoint's.
  static std::optional<int64_t> StepOf(std::string_view name);
};

inline constexpr const char* kManifestName = "manifest.json";
// The format that this release writes, and the newest that it reads.
inline constexpr int kCheckpointFormatVersion = 3;
// Versions that TrainingState records. Raise kDataRules with any change to the tokens that a file
// gives or to a schedule's rates, and kModelRules with any change to the model or the task that
// a pretrained folder gives.
inline constexpr int kDataRules = 1;
inline constexpr int kModelRules = 2;

// Returns whether a job could have come to `state`.
bool IsSound(const store::v1::TrainingState& state);
// Gives the spec in `manifest` the defaults of keys that came after it was written. Returns an
// error if the manifest's values could not have come from a job.
Status CheckManifest(store::v1::Manifest& manifest);

// Reads the manifest in the folder `checkpoint`. Returns kDataLoss if the manifest is missing or
// damaged, and kFailedPrecondition if a later release wrote it.
StatusOr<store::v1::Manifest> ReadManifest(const Path& checkpoint);
// Writes `manifest`, with its own checksum added, into the folder `checkpoint`.
Status WriteManifest(const Path& checkpoint, const store::v1::Manifest& manifest);

// Refuses `folder` if a new job there would delete, rename or overwrite files that no job wrote.
Status CheckFolderIsFree(const JobFolder& folder);

}  // namespace halfstep
