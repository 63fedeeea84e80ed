#include "coordinator/store/volume.h"

#include <unistd.h>

#include <regex>
#include <set>

#include "common/storage/model_files.h"

namespace halfstep::coordinator {

namespace {

// Workers wrote them, perhaps on a volume that is not the coordinator's.
Status CheckShards(const Path& folder, const store::v1::Manifest& manifest) {
  for (const store::v1::Shard& shard : manifest.shards()) {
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

// In a checkpoint that an automatic rollback set aside.
constexpr const char* kRolledBackMark = ".rolled-back";

// Deletes all but the latest `keep` of the checkpoints that automatic rollbacks set aside.
Status PruneUndone(const JobFolder& folder, int keep) {
  HS_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder.checkpoints()));
  std::set<std::pair<std::filesystem::file_time_type, Path>> undone;
  for (const std::string& name : names) {
    std::error_code error;
    const Path path = folder.checkpoints() / name;
    const auto time = std::filesystem::last_write_time(path / kRolledBackMark, error);
    if (!error && name.starts_with("undone-")) undone.emplace(time, path);
  }
  for (; std::ssize(undone) > keep; undone.erase(undone.begin()))
    HS_RETURN_IF_ERROR(CarryOut(Retire{undone.begin()->second, folder.trash()}));
  return OkStatus();
}

Status Undo(const OpenFolder& open, int64_t step) {
  const Path checkpoint = open.folder.checkpoint(step);
  HS_RETURN_IF_ERROR(open.max_undone ? File::Create(checkpoint / kRolledBackMark).status()
                                     : RemoveTree(checkpoint / kRolledBackMark));
  HS_RETURN_IF_ERROR(CarryOut(Retire{checkpoint, open.folder.undone(step), /*keep=*/true}));
  if (open.max_undone) HS_RETURN_IF_ERROR(PruneUndone(open.folder, *open.max_undone));
  return SyncFolder(open.folder.checkpoints());
}

// Removes the entries that match, and then the folder if it is empty.
Status RemoveMatches(const Path& folder, const std::regex& pattern) {
  HS_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  Status status;
  for (const std::string& name : names) {
    if (std::regex_match(name, pattern)) status.Update(RemoveTree(folder / name));
  }
  rmdir(folder.c_str());
  return status;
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
  std::set<int64_t> later;
  for (const std::string& name : names) {
    const std::optional<int64_t> step = JobFolder::StepOf(name);
    if (!step) continue;
    if (open.last_step && *step > *open.last_step) {
      if (!open.tentative) later.insert(*step);
      continue;
    }
    StatusOr<store::v1::Manifest>& manifest = found[*step] = ReadManifest(folder.checkpoint(*step));
    if (manifest.ok() && manifest->state().step() != *step) {
      manifest = Error(StatusCode::kDataLoss, "{} holds step {}", folder.checkpoint(*step).string(),
                       manifest->state().step());
    }
  }
  for (const int64_t step : later) HS_RETURN_IF_ERROR(Undo(open, step));
  std::error_code error;
  if (open.frozen_base && found.empty() &&
      std::filesystem::equivalent(*open.frozen_base, folder.model(), error)) {
    return Invalid(
        "model.pretrained is {}, where the export would replace the frozen weights that the "
        "checkpoints need; use a new folder",
        folder.model().string());
  }
  std::vector<const char*> model_files = {kConfigFile};
  model_files.insert(model_files.end(), kWeightsFiles.begin(), kWeightsFiles.end());
  for (const char* name : model_files) {
    if (!open.first_start || !found.empty() ||
        !std::filesystem::exists(folder.model() / name, error))
      continue;
    return Invalid(
        "{} is not this job's, and its export would replace it; move it or use a new folder",
        (folder.model() / name).string());
  }
  return FolderContents{std::move(found), FreeBytes(folder.checkpoints()).value_or(INT64_MAX),
                        HasWeights(folder.model())};
}

Status CarryOut(const Commit& commit) {
  if (commit.manifest) {
    HS_RETURN_IF_ERROR(CheckShards(commit.staging, *commit.manifest));
    HS_RETURN_IF_ERROR(WriteManifest(commit.staging, *commit.manifest));
    HS_RETURN_IF_ERROR(MakeFolders(commit.destination.parent_path()));
    HS_RETURN_IF_ERROR(MoveIntoPlace(
        commit.staging, commit.sets_aside ? UnusedPath(commit.destination) : commit.destination));
  } else {
    HS_RETURN_IF_ERROR(
        InstallAdapter(commit.staging, commit.adapter_destination, commit.adapter_files));
    HS_RETURN_IF_ERROR(InstallModel(commit.staging, commit.destination, commit.exported_files));
  }
  // The area itself stays, or a worker on NFS might go on looking in the old one.
  const Path area = commit.staging.parent_path();
  for (const std::string& name : ListFolder(area).value_or(std::vector<std::string>()))
    RemoveTree(area / name).IgnoreError();
  return OkStatus();
}

Status CheckWritable(const Sandbox& sandbox, const JobFolder& folder) {
  if (!sandbox.confines()) return OkStatus();
  const Sandbox volume{sandbox.volume, {sandbox.home()}};
  for (const Path& entry : folder.entries()) HS_RETURN_IF_ERROR(volume.Locate(entry).status());
  return OkStatus();
}

Status RemoveJobFiles(const Sandbox& sandbox, const v1::Job& job) {
  const JobFolder own{sandbox.volume / job.folder()};
  HS_RETURN_IF_ERROR(CheckWritable(sandbox, own));
  // A job that never started may have been refused for what its folder held.
  const bool trained = job.progress().has_parameters();
  Status status;
  for (const Path& entry : {own.history(), own.staging(), own.trash(), own.remote_inputs(),
                            own.archive_mark(), own.archiving(), own.restoring()})
    status.Update(RemoveTree(entry));
  status.Update(RemoveMatches(own.checkpoints(),
                              std::regex(trained ? R"((damaged-|undone-)?step-\d+(\.\d+)?)" : "")));
  status.Update(
      RemoveMatches(own.tensorboard(), std::regex(R"(events\.out\.tfevents\.\d+\.\d{12})")));
  status.Update(RemoveMatches(own.hypotheses(), std::regex(R"(step-\d+(-averaged)?\.txt)")));
  const std::vector<v1::ExportedFile> exported(job.exported_files().begin(),
                                               job.exported_files().end());
  if (trained) status.Update(RemoveModel(own.model(), exported));
  const std::vector<v1::ExportedFile> adapter(job.adapter_files().begin(),
                                              job.adapter_files().end());
  if (!adapter.empty()) status.Update(RemoveModel(own.adapter(), adapter));
  if (job.folder() != ".") rmdir(own.root.c_str());
  return status;
}

Status CarryOut(const Retire& retire) {
  if (std::error_code error; !std::filesystem::exists(retire.from, error)) return OkStatus();
  if (retire.keep) return MoveIntoPlace(retire.from, UnusedPath(retire.to));
  HS_RETURN_IF_ERROR(MoveIntoPlace(retire.from, retire.to));
  return RemoveTree(retire.to);
}

}  // namespace halfstep::coordinator
