#pragma once

#include <map>
#include <optional>

#include "coordinator/effects.h"
#include "coordinator/job/checkpoint_index.h"
#include "tests/sim/model.h"

namespace halfstep::sim {

// The shared volume. A file holds its writer's weights.
class Volume {
 public:
  struct Folder {
    std::map<std::string, Weights> files;
    std::optional<store::v1::Manifest> manifest;
  };

  Status Write(const Path& folder, const std::string& file, const Weights& weights) {
    HS_RETURN_IF_ERROR(CheckRoom());
    folders_[folder].files[file] = weights;
    return OkStatus();
  }

  // Null if there is none.
  const Folder* Find(const Path& path) const {
    const auto found = folders_.find(path);
    return found == folders_.end() ? nullptr : &found->second;
  }

  coordinator::FolderContents Open(const coordinator::OpenFolder& open) {
    Remove(open.folder.staging());
    coordinator::FolderContents contents;
    for (auto entry = folders_.begin(); entry != folders_.end();) {
      const auto& [path, folder] = *entry++;
      const int64_t step = folder.manifest ? folder.manifest->state().step() : 0;
      if (path != open.folder.checkpoint(step)) continue;
      if (step > open.last_step.value_or(step)) {
        if (!open.tentative) Remove(Path(path));
      } else {
        contents.checkpoints[step] = *folder.manifest;
      }
    }
    return contents;
  }

  // It does not look at the files, so that the referee finds out if the core commits too soon.
  Status Commit(const coordinator::Commit& commit) {
    HS_RETURN_IF_ERROR(CheckRoom());
    folders_[commit.destination] = {folders_[commit.staging].files, commit.manifest};
    Remove(commit.staging.parent_path());
    return OkStatus();
  }

  void Remove(const Path& tree) {
    const std::string prefix = tree.string() + "/";
    std::erase_if(folders_,
                  [&](const auto& entry) { return (entry.first + "/").starts_with(prefix); });
  }

  bool full = false;

 private:
  Status CheckRoom() const {
    return full ? absl::ResourceExhaustedError("the disk is full") : OkStatus();
  }

  std::map<std::string, Folder> folders_;
};

}  // namespace halfstep::sim
