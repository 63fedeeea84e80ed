#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/files.h"

namespace halfstep {

// A file that is read in random places, and must give the same bytes every time. The first read of
// each block records its checksum and later reads compare with that, so read all of the file once
// before relying on it. Copies share the checksums, and any thread may read.
class CheckedFile {
 public:
  // Takes `file` and keeps it open, so that replacing or deleting its path does no harm. A process
  // that has used half of its descriptors opens the path again for each read instead.
  static StatusOr<CheckedFile> Open(File file);

  const Path& path() const { return shared_->path; }
  int64_t size() const { return shared_->size; }

  // Fills `out` from `offset` on, which must not reach past size(). Returns kInvalidArgument if the
  // bytes have changed since they were first read.
  Status Read(int64_t offset, std::span<std::byte> out) const;
  // Reads `count` bytes from `offset` on, or as many as the file has.
  StatusOr<std::string> ReadUpTo(int64_t offset, int64_t count) const;
  // Returns the error for a file that no longer holds what it did.
  Status Changed() const {
    return Invalid(
        "{} was changed while the job was reading it; restore it and resume, or start a new job",
        path().string());
  }

 private:
  struct Shared {
    Path path;
    int64_t size = 0;
    int64_t block_bytes = 0;
    std::optional<File> file;
    std::vector<std::atomic<uint32_t>> checksums;  // By block; 0 until the block has been read.
  };

  Status ReadUnchecked(int64_t offset, std::span<std::byte> out) const;

  std::shared_ptr<Shared> shared_;
};

}  // namespace halfstep
