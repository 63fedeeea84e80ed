#pragma once

#include <sys/types.h>

#include <memory>
#include <span>
#include <string>

#include "common/files.h"

namespace halfstep {

// A file that is read in random places, through a mapping so that it holds no descriptor. What was
// read does not stay in the process's memory. Copies share the mapping, and any thread may read.
class MappedFile {
 public:
  // The file is not empty.
  static StatusOr<MappedFile> Map(const File& file);

  const Path& path() const { return path_; }
  int64_t size() const { return size_; }

  // Fills `out`, which must not reach past size().
  void Read(int64_t offset, std::span<std::byte> out) const;
  // So many bytes, or as many as there are.
  std::string ReadUpTo(int64_t offset, int64_t count) const;

  // Call it before reading: to touch a page past the end of a file that has shrunk would kill the
  // process. A file that was replaced or deleted does no harm, since the mapping keeps the old one.
  Status CheckWhole() const;
  // The error for a file that no longer holds what it did.
  Status Changed() const {
    return Invalid("{} was changed while the job was reading it", path_.string());
  }

 private:
  Path path_;
  std::shared_ptr<std::byte> bytes_;
  int64_t size_ = 0;
  ino_t inode_ = 0;
};

}  // namespace halfstep
