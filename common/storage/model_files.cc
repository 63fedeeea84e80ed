#include "common/storage/model_files.h"

#include <unistd.h>

#include <algorithm>
#include <vector>

#include "common/checksum.h"
#include "common/storage/folder.h"

namespace halfstep {
namespace {

bool Exists(const Path& path) {
  std::error_code error;
  return std::filesystem::exists(path, error);
}

// Empty if it cannot be read.
std::string ChecksumAt(const Path& path) {
  const StatusOr<File> file = File::OpenToRead(path);
  return file.ok() ? ChecksumOf(*file).value_or("") : "";
}

bool IsAsWritten(const Path& path, std::span<const v1::ExportedFile> written) {
  const std::string checksum = ChecksumAt(path);
  return std::ranges::any_of(written, [&](const v1::ExportedFile& file) {
    return file.name() == path.filename() && file.xxh3() == checksum;
  });
}

Status SetAside(const Path& path) { return ReplaceFile(path, UnusedPath(path)); }

std::vector<std::string> CompanionNames() {
  std::vector<std::string> names(kTokenizerFiles.begin(), kTokenizerFiles.end());
  names.emplace_back(kGenerationConfigFile);
  return names;
}

// Moves the files `names` from `staging` into `model`, in place of those that were `written`.
Status ReplaceWritten(const Path& staging, const std::vector<std::string>& names, const Path& model,
                      std::span<const v1::ExportedFile> written) {
  for (const std::string& name : names) {
    if (Exists(model / name) && !IsAsWritten(model / name, written) &&
        ChecksumAt(model / name) != ChecksumAt(staging / name))
      HS_RETURN_IF_ERROR(SetAside(model / name));
  }
  for (const v1::ExportedFile& file : written) {
    const Path path = model / file.name();
    if (std::ranges::count(names, file.name()) > 0 || !Exists(path)) continue;
    HS_RETURN_IF_ERROR(IsAsWritten(path, written) ? RemoveTree(path) : SetAside(path));
  }
  return MoveFilesInto(staging, model);
}

}  // namespace

bool HasWeights(const Path& model) {
  return std::ranges::any_of(kWeightsFiles, [&](const char* name) { return Exists(model / name); });
}

Path ModelIn(const Path& folder) {
  const Path exported = JobFolder{folder}.model();
  return !HasWeights(folder) && HasWeights(exported) ? exported : folder;
}

Status InstallModel(const Path& staging, const Path& model,
                    std::span<const v1::ExportedFile> written) {
  HS_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(staging));
  if (names.empty())
    return Error(StatusCode::kNotFound, "nothing was written in {}", staging.string());
  // A folder, such as that of a second adapter, has no checksum to tell whose it is.
  for (const std::string& name : names) {
    if (std::error_code error; std::filesystem::is_directory(model / name, error))
      HS_RETURN_IF_ERROR(SetAside(model / name));
  }
  if (written.empty() && HasWeights(model)) {
    // The job's database is new, or is from a release that kept no list.
    if (ChecksumAt(model / kConfigFile) != ChecksumAt(staging / kConfigFile))
      HS_RETURN_IF_ERROR(SetAsideOtherModelsFiles(model, names));
    return MoveFilesInto(staging, model);
  }
  return ReplaceWritten(staging, names, model, written);
}

Status InstallAdapter(const Path& staging, const Path& adapter,
                      std::span<const v1::ExportedFile> written) {
  const Path staged = staging / kStagedAdapter;
  if (!Exists(staged)) return written.empty() ? OkStatus() : RemoveModel(adapter, written);
  HS_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(staged));
  HS_RETURN_IF_ERROR(ReplaceWritten(staged, names, adapter, written));
  return RemoveTree(staged);
}

Status SetAsideOtherModelsFiles(const Path& model, std::span<const std::string> names) {
  for (const std::string& name : CompanionNames()) {
    if (std::ranges::count(names, name) == 0 && Exists(model / name))
      HS_RETURN_IF_ERROR(SetAside(model / name));
  }
  return OkStatus();
}

bool IsHalfstepsWeights(const Path& path) {
  const StatusOr<File> file = File::OpenToRead(path);
  return file.ok() &&
         file->Head(256).value_or("").find(R"("producer":"halfstep")") != std::string::npos;
}

Status RemoveModel(const Path& model, std::span<const v1::ExportedFile> written) {
  std::vector<std::string> names = CompanionNames();
  names.insert(names.end(), {kConfigFile, kWeightsFile});
  for (const v1::ExportedFile& file : written) names.push_back(file.name());
  Status status;
  for (const std::string& name : names) {
    if (written.empty() || IsAsWritten(model / name, written))
      status.Update(RemoveTree(model / name));
  }
  rmdir(model.c_str());
  return status;
}

}  // namespace halfstep
