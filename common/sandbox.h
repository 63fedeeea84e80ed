#pragma once

#include <string>
#include <vector>

#include "common/files.h"

namespace halfstep {

// Where a job's paths start, and where they may lead. It follows links as they are at the call, so
// it holds against whoever has only the API, which cannot make one. Refusals are kInvalidArgument.
struct Sandbox {
  Path volume;
  // Real paths, the volume's among them. With none, a job reads whatever its workers can.
  std::vector<Path> roots;
  // The coordinator's state, which is closed to jobs even if a root holds it.
  Path state_folder;

  // From a FormTask or a ProbeTask.
  template <typename Task>
  static Sandbox Of(const Task& task) {
    return {task.volume(), {task.roots().begin(), task.roots().end()}, task.state_folder()};
  }
  template <typename Task>
  void CopyTo(Task& task) const {
    task.set_volume(volume);
    for (const Path& root : roots) task.add_roots(root);
    task.set_state_folder(state_folder);
  }

  bool confines() const { return !roots.empty(); }

  // The path to use. It need not exist.
  StatusOr<Path> Locate(const Path& path) const;
  // Likewise, for what a job asks to read. Under a root, hidden names are refused too: they are the
  // daemons' own, or else someone's keys and settings.
  StatusOr<Path> LocateInput(const Path& path) const;
  // Likewise, for a folder and each thing in it that is not hidden.
  StatusOr<Path> LocateFolder(const Path& path) const;
  // A glob's matches, sorted. A name that exists, or has no wildcard, is taken as it is.
  StatusOr<std::vector<Path>> Expand(const std::string& pattern) const;
};

bool HasHiddenName(const Path& path);
// By their names alone. A path is within itself.
bool IsWithin(const Path& path, const Path& folder);
// Absolute and free of links, as far as it exists. A link that leads nowhere is refused, since a
// write would follow it.
StatusOr<Path> FollowLinks(const Path& path);

}  // namespace halfstep
