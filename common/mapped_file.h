#pragma once

#include <sys/types.h>

#include <memory>
#include <string_view>

#include "common/files.h"

namespace halfstep {

// A file that is read in random places through memory. Copies share the mapping.
class MappedFile {
 public:
  // The file is not empty.
  static StatusOr<MappedFile> Map(const File& file);

  const Path& path() const { return path_; }
  int64_t size() const { return size_; }
  const char* data() const { return bytes_.get(); }

  // Call it before reading: to touch a page past the end of a file that has shrunk would kill the
  // process. A file that was replaced or deleted does no harm, since the mapping keeps the old one.
  Status CheckWhole() const;
  // The error for a file that no longer holds what it did.
  Status Changed() const {
    return Invalid("{} was changed while the job was reading it", path_.string());
  }

 private:
  Path path_;
  std::shared_ptr<const char> bytes_;
  int64_t size_ = 0;
  ino_t inode_ = 0;
};

}  // namespace halfstep
