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
  // Opens the regular file at `path`. Refuses folders, pipes and devices, and does not block on
  // them.
  static StatusOr<File> OpenToRead(const Path& path);
  // Opens `path` to be read in sequence. Blocks on a pipe until the pipe has a writer.
  static StatusOr<File> OpenFileOrPipe(const Path& path);
  // Opens `path` for writing, and empties the file if it exists.
  static StatusOr<File> Create(const Path& path);
  // Opens `path` for reading and appending, and creates the file if it is missing.
  static StatusOr<File> OpenToAppend(const Path& path);
  // Opens `path` as OpenToAppend does, and holds an exclusive lock until the File is closed or the
  // process ends. Returns kAborted if another File has the lock.
  static StatusOr<File> Lock(const Path& path);

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  const Path& path() const { return path_; }
  int descriptor() const { return descriptor_; }

  // Returns the file's present size in bytes.
  StatusOr<int64_t> Size() const;
  // Fills `out` from `offset` on. Returns kDataLoss if the file ends first.
  Status ReadAt(int64_t offset, std::span<std::byte> out) const;
  // Returns the file's first `count` bytes, or all if there are fewer.
  StatusOr<std::string> Head(int64_t count) const;
  // Writes all of `bytes` at the file's position, without syncing.
  Status Write(std::span<const std::byte> bytes);
  // Writes all of `text` at the file's position, without syncing.
  Status Write(std::string_view text) { return Write(std::as_bytes(std::span(text))); }
  // Sets the file's length to `size` bytes.
  Status Truncate(int64_t size);
  // Waits until what was written is on the disk.
  Status Sync();

 private:
  static StatusOr<File> Open(const Path& path, int flags);
  File(int descriptor, Path path) : descriptor_(descriptor), path_(std::move(path)) {}

  friend Status SyncFolder(const Path& path);

  int descriptor_;
  Path path_;
};

// Reads a file or a pipe to its end, and refuses one that holds more than `limit_bytes`.
StatusOr<std::string> ReadFile(const Path& path, int64_t limit_bytes);

// Durably replaces the file at `path` with `content`. A reader sees the old content or the new,
// never a part.
Status WriteFileAtomically(const Path& path, std::string_view content);
// Durably renames the file `from`, which was written and synced, to `to`.
Status ReplaceFile(const Path& from, const Path& to);

// Returns `path`, which must exist, as an absolute path that is free of symbolic links.
StatusOr<Path> RealPath(const Path& path);

// Returns `path` if nothing is there, or else the first free one of "path.1", "path.2" and so on.
Path UnusedPath(const Path& path);

// Creates the folder `path` and any missing parents.
Status MakeFolders(const Path& path);
// Returns how much this process may still write on the file system of `path`, which must exist.
StatusOr<int64_t> FreeBytes(const Path& path);
// Waits until the entries of the folder `path` are on the disk.
Status SyncFolder(const Path& path);
// Waits until the folder `path` and all that is under it are on the disk.
Status SyncTree(const Path& path);
// Deletes `path` and all that is under it. Succeeds if nothing is there.
Status RemoveTree(const Path& path);
// Returns the sorted names in the folder `path`, or none if the folder does not exist.
StatusOr<std::vector<std::string>> ListFolder(const Path& path);

// Durably renames the folder `from` to `to`, replacing whatever is there.
Status MoveIntoPlace(const Path& from, const Path& to);
// Durably renames each file of the folder `from` into `to`, and leaves the others there alone.
Status MoveFilesInto(const Path& from, const Path& to);

}  // namespace halfstep
