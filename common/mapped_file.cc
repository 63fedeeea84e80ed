#include "common/mapped_file.h"

#include <sys/mman.h>
#include <sys/stat.h>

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
  made.bytes_.reset(static_cast<const char*>(mapped),
                    [mapped, size = info.st_size](const char*) { munmap(mapped, size); });
  return made;
}

Status MappedFile::CheckWhole() const {
  struct stat info{};
  return stat(path_.c_str(), &info) == 0 && info.st_ino == inode_ && info.st_size < size_
             ? Changed()
             : OkStatus();
}

}  // namespace halfstep
