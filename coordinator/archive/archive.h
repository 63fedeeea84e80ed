#pragma once

#include <absl/functional/function_ref.h>

#include <map>
#include <optional>
#include <string>

#include "common/storage/folder.h"
#include "coordinator/archive/rclone.h"
#include "halfstep/store/v1/archive.pb.h"
#include "halfstep/v1/job.pb.h"

namespace halfstep::coordinator {

// The format of archive.json and .archive.json that this release writes, and the newest it reads.
inline constexpr int kArchiveFormatVersion = 1;

// One job's archive, which has the layout of its folder and an index, archive.json. Every call
// blocks. A refusal of the archive itself is kInvalidArgument.
//
// Invariant: all that the index lists is whole. So a copy is listed after its last file has
// arrived, and is taken off the list before any of its files is replaced or deleted.
class Archive {
 public:
  // Runs its argument while no checkpoint or export is being moved into place.
  using Exclusive = absl::FunctionRef<Status(absl::FunctionRef<Status()>)>;

  // `location` is the rclone path of the archive of `job`, whose files are in `folder`. `rclone`
  // and `job` must outlive this.
  Archive(const Rclone& rclone, std::string location, const v1::Job& job, JobFolder folder);

  // The index, as far as it is known.
  const store::v1::ArchiveIndex& index() const { return index_; }
  // Whether that lists the job's latest export.
  bool HasExport() const;
  // Whether that lists all that the folder has. It asks the store nothing.
  bool IsCurrent() const;

  // Refuses an archive that another job writes. A store that does not answer soon is no error.
  Status CheckIsOwn();
  // Fills a folder that has no checkpoint with the archive's, if it has any. The archive may be
  // that of an earlier job, if this one has its name and can carry on from it.
  // Those that `undone` rules out, as in Setbacks, are set aside.
  Status Restore(const std::map<int64_t, int64_t>& undone);
  // Copies to the archive what it lacks, newest first, and then deletes what the folder has
  // dropped.
  Status Sync(Exclusive exclusively);

 private:
  using Checksums = std::map<int64_t, std::string>;  // Of manifests, by step.

  std::string At(const std::string& relative) const { return JoinRemote(location_, relative); }
  Checksums LocalCheckpoints() const;
  std::optional<std::string> LocalExport() const;
  // None if the archive is new.
  StatusOr<std::optional<store::v1::ArchiveIndex>> FetchIndex(absl::Duration patience) const;
  // Takes `found` as the index, if this job wrote it, or has restored from it as it still is.
  Status Adopt(std::optional<store::v1::ArchiveIndex> found);
  Status WriteIndex();
  Status WriteMark() const;
  Status DropUndone(const Checksums& local);
  // Returns where the job's folder `name` can be read as it is now, until the next call.
  Path Pin(const std::string& name) const;
  // Copies the newest checkpoint that the archive lacks, if there is one, and returns its step.
  StatusOr<std::optional<int64_t>> CopyNewestMissing(Exclusive exclusively);
  Status CopyExport(const std::string& checksum, Exclusive exclusively);
  Status Prune();

  const Rclone& rclone_;
  const std::string location_;
  const v1::Job& job_;
  const JobFolder folder_;
  const std::string writer_;
  store::v1::ArchiveIndex index_;
};

// Returns whether `folder` has a checkpoint that is not set aside.
bool HasCheckpoint(const JobFolder& folder);

}  // namespace halfstep::coordinator
