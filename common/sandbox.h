#pragma once

#include <string>
#include <vector>

#include "common/files.h"

namespace halfstep {

// The folders of the volume that hold a folder for each owner, and the tokenised data of all jobs.
inline constexpr const char* kUsersFolder = "users";
inline constexpr const char* kTokenCacheFolder = "token-cache";

// Returns the only folder in which `owner` may write, as a path from the volume. With no owner it
// is empty, since all of the volume is open.
inline Path HomeOf(const std::string& owner) {
  return owner.empty() ? Path() : Path(kUsersFolder) / owner;
}

// Says where a job's paths start, and where they may lead. Links are followed as they are at each
// call, so the sandbox holds against whoever has only the API, which cannot make a link. Refusals
// are kInvalidArgument.
struct Sandbox {
  Path volume;
  // Real paths, the volume's among them. With none, a job reads whatever its workers can.
  std::vector<Path> roots;
  // The coordinator's state, which is closed to jobs even if a root holds it.
  Path state_folder;
  // If it is set, the other owners' parts of the volume are closed.
  std::string owner;
  // The rclone paths under which jobs may read, through copies that the coordinator makes.
  std::vector<std::string> remotes;

  // Returns the sandbox that `task`, a FormTask or a ProbeTask, describes.
  template <typename Task>
  static Sandbox Of(const Task& task) {
    return {task.volume(),
            {task.roots().begin(), task.roots().end()},
            task.state_folder(),
            task.owner()};
  }
  // Writes the sandbox into `task`, a FormTask or a ProbeTask.
  template <typename Task>
  void CopyTo(Task& task) const {
    task.set_volume(volume);
    for (const Path& root : roots) task.add_roots(root);
    task.set_state_folder(state_folder);
    task.set_owner(owner);
  }

  // Returns whether paths must stay under `roots`.
  bool confines() const { return !roots.empty(); }

  // Returns this sandbox as it is for the jobs of `name`.
  Sandbox For(const std::string& name) const {
    Sandbox own = *this;
    own.owner = name;
    return own;
  }
  // Returns the only folder in which `owner` may write, which is the volume if there is no owner.
  Path home() const { return owner.empty() ? volume : volume / HomeOf(owner); }
  // Returns whether the path `real`, which is free of links, holds what is another owner's. The
  // token cache does, since it has the text of everyone's data.
  bool IsAnothers(const Path& real) const;

  // Resolves `path` against the volume, and refuses a result outside the sandbox. The path need not
  // exist.
  StatusOr<Path> Locate(const Path& path) const;
  // Resolves `path`, which a job asks to read, as Locate does. Under a root, hidden names are
  // refused too: they are the daemons' own, or else someone's keys and settings.
  StatusOr<Path> LocateInput(const Path& path) const;
  // Resolves the folder `path` as LocateInput does, and checks each entry in it that is not hidden.
  StatusOr<Path> LocateFolder(const Path& path) const;
  // Returns the sorted matches of the glob `pattern`. A name that exists, or has no wildcard, is
  // taken as it is.
  StatusOr<std::vector<Path>> Expand(const std::string& pattern) const;
};

// Refuses a `name` that an owner cannot have.
Status CheckOwnerName(const std::string& name);
// Returns whether any name in `path` is hidden, that is, starts with a dot.
bool HasHiddenName(const Path& path);
// Returns whether `path` is `folder` or lies under it, judging by their names alone.
bool IsWithin(const Path& path, const Path& folder);
// Makes `path` absolute and free of links, as far as it exists. Refuses a dangling link, since a
// write would follow it.
StatusOr<Path> FollowLinks(const Path& path);

}  // namespace halfstep
