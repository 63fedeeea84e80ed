#include "coordinator/server/volume.h"

#include <unistd.h>

namespace halfstep::coordinator {

namespace {

// Workers wrote them, perhaps on a volume that is not the coordinator's.
Status CheckShards(const Path& folder, const v1::Manifest& manifest) {
  for (const v1::Shard& shard : manifest.shards()) {
    std::error_code error;
    const uintmax_t size = std::filesystem::file_size(folder / shard.file(), error);
    if (error || static_cast<int64_t>(size) != shard.size_bytes()) {
      return Error(StatusCode::kNotFound,
                   "{} is not as its worker wrote it; do all see the same volume?",
                   (folder / shard.file()).string());
    }
  }
  return OkStatus();
}

}  // namespace

StatusOr<FolderContents> CarryOut(const OpenFolder& open) {
  const JobFolder& folder = open.folder;
  HS_RETURN_IF_ERROR(MakeFolders(folder.checkpoints()));
  HS_RETURN_IF_ERROR(SyncFolder(folder.root));
  // A worker of an earlier generation may still be writing here. What it leaves goes next time.
  CarryOut(Retire{folder.staging(), folder.trash()}).IgnoreError();
  HS_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder.checkpoints()));
  FoundCheckpoints found;
  for (const std::string& name : names) {
    const std::optional<int64_t> step = JobFolder::StepOf(name);
    if (!step) continue;
    if (open.last_step && *step > *open.last_step) {
      if (open.tentative) continue;
      const Path aside = open.keeps_retired ? folder.undone(*step) : folder.trash();
      HS_RETURN_IF_ERROR(CarryOut(Retire{folder.checkpoint(*step), aside, open.keeps_retired}));
      HS_RETURN_IF_ERROR(SyncFolder(folder.checkpoints()));
      continue;
    }
    StatusOr<v1::Manifest>& manifest = found[*step] = ReadManifest(folder.checkpoint(*step));
    if (manifest.ok() && manifest->state().step() != *step) {
      manifest = Error(StatusCode::kDataLoss, "{} holds step {}", folder.checkpoint(*step).string(),
                       manifest->state().step());
    }
  }
  std::error_code error;
  for (const char* name : {"config.json", "model.safetensors"}) {
    if (!open.first_start || !found.empty() ||
        !std::filesystem::exists(folder.model() / name, error))
      continue;
    return Invalid(
        "{} is not this job's, and its export would replace it; move it or use a new folder",
        (folder.model() / name).string());
  }
  return FolderContents{std::move(found), FreeBytes(folder.checkpoints()).value_or(INT64_MAX)};
}

Status CarryOut(const Commit& commit) {
  if (commit.manifest) {
    HS_RETURN_IF_ERROR(CheckShards(commit.staging, *commit.manifest));
    HS_RETURN_IF_ERROR(WriteManifest(commit.staging, *commit.manifest));
    HS_RETURN_IF_ERROR(MakeFolders(commit.destination.parent_path()));
  }
  HS_RETURN_IF_ERROR(
      (commit.manifest ? MoveIntoPlace : MoveFilesInto)(commit.staging, commit.destination));
  // The area itself stays, or a worker on NFS might go on looking in the old one.
  const Path area = commit.staging.parent_path();
  for (const std::string& name : ListFolder(area).value_or(std::vector<std::string>()))
    RemoveTree(area / name).IgnoreError();
  return OkStatus();
}

Status CheckWritable(const Sandbox& sandbox, const JobFolder& folder) {
  if (!sandbox.confines()) return OkStatus();
  const Sandbox volume{sandbox.volume, {sandbox.volume}};
  for (const Path& entry : folder.entries()) HS_RETURN_IF_ERROR(volume.Locate(entry).status());
  return OkStatus();
}

Status RemoveJobFiles(const Sandbox& sandbox, const std::string& folder) {
  const JobFolder own{sandbox.volume / folder};
  HS_RETURN_IF_ERROR(CheckWritable(sandbox, own));
  Status status;
  for (const Path& entry : own.entries()) status.Update(RemoveTree(entry));
  if (folder != ".") rmdir(own.root.c_str());
  return status;
}

Status CarryOut(const Retire& retire) {
  if (std::error_code error; !std::filesystem::exists(retire.from, error)) return OkStatus();
  if (retire.keep) return MoveIntoPlace(retire.from, UnusedPath(retire.to));
  HS_RETURN_IF_ERROR(MoveIntoPlace(retire.from, retire.to));
  return RemoveTree(retire.to);
}

}  // namespace halfstep::coordinator
