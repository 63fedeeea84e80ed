// Files, with the syncs that make a write survive a power cut. Every error names its path.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/status.h"

namespace halfstep {

using Path = std::filesystem::path;

// Owns a file descriptor.
class File {
 public:
  // Refuses folders, pipes and devices, and does not block on them.
  static StatusOr<File> OpenToRead(const Path& path);
  // Empties the file if it exists.
  static StatusOr<File> Create(const Path& path);
  static StatusOr<File> OpenToAppend(const Path& path);
  // As OpenToAppend, and holds an exclusive lock until it is closed or the process ends. kAborted
  // if another has it.
  static StatusOr<File> Lock(const Path& path);

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  const Path& path() const { return path_; }
  int descriptor() const { return descriptor_; }

  StatusOr<int64_t> Size() const;
  // Fills `out`; kDataLoss if the file ends first.
  Status ReadAt(int64_t offset, std::span<std::byte> out) const;
  // Its first bytes: `count`, or all if there are fewer.
  StatusOr<std::string> Head(int64_t count) const;
  Status Write(std::span<const std::byte> bytes);
  Status Write(std::string_view text) { return Write(std::as_bytes(std::span(text))); }
  Status Truncate(int64_t size);
  Status Sync();

 private:
  static StatusOr<File> Open(const Path& path, int flags);
  File(int descriptor, Path path) : descriptor_(descriptor), path_(std::move(path)) {}

  friend StatusOr<std::string> ReadFile(const Path& path, int64_t limit_bytes);
  friend Status SyncFolder(const Path& path);

  int descriptor_;
  Path path_;
};

// Reads a file or a pipe to its end, and refuses one that holds more than `limit_bytes`.
StatusOr<std::string> ReadFile(const Path& path, int64_t limit_bytes);

// A reader sees the old content or the new, never a part.
Status WriteFileAtomically(const Path& path, std::string_view content);
// Durably renames a file that was written and synced.
Status ReplaceFile(const Path& from, const Path& to);

// Absolute, and free of symbolic links. The path must exist.
StatusOr<Path> RealPath(const Path& path);

// `path`, or else the first of "path.1", "path.2" and so on at which nothing is.
Path UnusedPath(const Path& path);

Status MakeFolders(const Path& path);
// What this process may still write on the file system of a path that exists.
StatusOr<int64_t> FreeBytes(const Path& path);
Status SyncFolder(const Path& path);
// Succeeds if there is nothing at `path`.
Status RemoveTree(const Path& path);
// The names in a folder, sorted; none if it does not exist.
StatusOr<std::vector<std::string>> ListFolder(const Path& path);

// Durably renames the folder `from` to `to`, replacing whatever is there.
Status MoveIntoPlace(const Path& from, const Path& to);
// Durably renames each file of the folder `from` into `to`, and leaves the others there alone.
Status MoveFilesInto(const Path& from, const Path& to);

}  // namespace halfstep
