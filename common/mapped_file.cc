#include "common/mapped_file.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>

namespace halfstep {

StatusOr<MappedFile> MappedFile::Map(const File& file) {
  struct stat info{};
  if (fstat(file.descriptor(), &info) != 0) return ErrnoError(file.path().string());
  void* mapped = mmap(nullptr, info.st_size, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (mapped == MAP_FAILED) return ErrnoError(fmt::format("cannot map {}", file.path().string()));
  madvise(mapped, info.st_size, MADV_RANDOM);
  MappedFile made;
  made.path_ = file.path();
  made.size_ = info.st_size;
  made.inode_ = info.st_ino;
  made.bytes_.reset(static_cast<std::byte*>(mapped),
                    [mapped, size = info.st_size](std::byte*) { munmap(mapped, size); });
  return made;
}

void MappedFile::Read(int64_t offset, std::span<std::byte> out) const {
  HS_CHECK(offset >= 0 && offset + std::ssize(out) <= size_);
  std::copy_n(bytes_.get() + offset, out.size(), out.begin());
  // A fault also maps those of a page's neighbours that are cached, up to a huge page of them.
  constexpr int64_t kReach = 2 << 20;
  const int64_t first = std::max<int64_t>(offset / kReach - 1, 0) * kReach;
  madvise(bytes_.get() + first, std::min(size_, offset + std::ssize(out) + kReach) - first,
          MADV_DONTNEED);
}

std::string MappedFile::ReadUpTo(int64_t offset, int64_t count) const {
  std::string bytes(std::clamp<int64_t>(count, 0, size_ - offset), '\0');
  Read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

Status MappedFile::CheckWhole() const {
  struct stat info{};
  return stat(path_.c_str(), &info) == 0 && info.st_ino == inode_ && info.st_size < size_
             ? Changed()
             : OkStatus();
}

}  // namespace halfstep
