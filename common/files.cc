#include "common/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <utility>

#include "common/text.h"

namespace halfstep {
namespace {

Status FromErrorCode(const std::error_code& error, std::string_view verb, const Path& path) {
  if (!error) return OkStatus();
  errno = error.value();
  return ErrnoError(fmt::format("cannot {} {}", verb, path.string()));
}

Status FromResult(int64_t result, std::string_view verb, const Path& path) {
  return result >= 0 ? OkStatus() : FromErrorCode({errno, std::generic_category()}, verb, path);
}

Path FolderOf(const Path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

}  // namespace

StatusOr<File> File::Open(const Path& path, int flags) {
  const int descriptor = open(path.c_str(), flags | O_CLOEXEC, 0666);
  HS_RETURN_IF_ERROR(FromResult(descriptor, "open", path));
  return File(descriptor, path);
}

StatusOr<File> File::OpenToRead(const Path& path) {
  HS_ASSIGN_OR_RETURN(File file, Open(path, O_RDONLY | O_NONBLOCK));
  struct stat info{};
  HS_RETURN_IF_ERROR(FromResult(fstat(file.descriptor_, &info), "examine", path));
  if (S_ISDIR(info.st_mode)) return Invalid("{} is a folder, not a file", path.string());
  if (!S_ISREG(info.st_mode)) return Invalid("{} is not a regular file", path.string());
  return file;
}

StatusOr<File> File::OpenFileOrPipe(const Path& path) { return Open(path, O_RDONLY); }

StatusOr<File> File::Create(const Path& path) { return Open(path, O_WRONLY | O_CREAT | O_TRUNC); }

StatusOr<File> File::OpenToAppend(const Path& path) {
  return Open(path, O_RDWR | O_CREAT | O_APPEND);
}

StatusOr<File> File::Lock(const Path& path) {
  HS_ASSIGN_OR_RETURN(File file, Open(path, O_RDWR | O_CREAT | O_APPEND));
  const int result = flock(file.descriptor_, LOCK_EX | LOCK_NB);
  if (result != 0 && errno == EWOULDBLOCK) {
    return Error(StatusCode::kAborted, "another process holds {}", path.string());
  }
  HS_RETURN_IF_ERROR(FromResult(result, "lock", path));
  return file;
}

File::File(File&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)), path_(std::move(other.path_)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(path_, other.path_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

StatusOr<int64_t> File::Size() const {
  struct stat info{};
  HS_RETURN_IF_ERROR(FromResult(fstat(descriptor_, &info), "examine", path_));
  return info.st_size;
}

Status File::ReadAt(int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(pread(descriptor_, out.data(), out.size(), offset));
    HS_RETURN_IF_ERROR(FromResult(count, "read", path_));
    if (count == 0) {
      return Error(StatusCode::kDataLoss, "{} is cut short at byte {}", path_.string(), offset);
    }
    out = out.subspan(count);
    offset += count;
  }
  return OkStatus();
}

StatusOr<std::string> File::Head(int64_t count) const {
  HS_ASSIGN_OR_RETURN(const int64_t size, Size());
  std::string head(std::min(count, size), ' ');
  HS_RETURN_IF_ERROR(ReadAt(0, std::as_writable_bytes(std::span(head))));
  return head;
}

Status File::Write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(write(descriptor_, bytes.data(), bytes.size()));
    HS_RETURN_IF_ERROR(FromResult(count, "write", path_));
    bytes = bytes.subspan(count);
  }
  return OkStatus();
}

Status File::Truncate(int64_t size) {
  return FromResult(ftruncate(descriptor_, size), "truncate", path_);
}

Status File::Sync() { return FromResult(fsync(descriptor_), "sync", path_); }

StatusOr<std::string> ReadFile(const Path& path, int64_t limit_bytes) {
  HS_ASSIGN_OR_RETURN(const File file, File::OpenFileOrPipe(path));
  std::string content;
  std::array<char, 1 << 16> block{};
  while (std::ssize(content) <= limit_bytes) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(file.descriptor(), block.data(), block.size()));
    HS_RETURN_IF_ERROR(FromResult(count, "read", path));
    if (count == 0) return content;
    content.append(block.data(), count);
  }
  return Invalid("{} is larger than the limit of {}", path.string(),
                 FormatBytes(static_cast<double>(limit_bytes)));
}

Status WriteFileAtomically(const Path& path, std::string_view content) {
  const Path partial = path.string() + ".partial";
  HS_ASSIGN_OR_RETURN(File file, File::Create(partial));
  HS_RETURN_IF_ERROR(file.Write(content));
  HS_RETURN_IF_ERROR(file.Sync());
  return ReplaceFile(partial, path);
}

Status ReplaceFile(const Path& from, const Path& to) {
  HS_RETURN_IF_ERROR(FromResult(rename(from.c_str(), to.c_str()), "replace", to));
  return SyncFolder(FolderOf(to));
}

StatusOr<Path> RealPath(const Path& path) {
  std::error_code error;
  Path real = std::filesystem::canonical(path, error);
  HS_RETURN_IF_ERROR(FromErrorCode(error, "find", path));
  return real;
}

Path UnusedPath(const Path& path) {
  Path unused = path;
  std::error_code error;
  for (int number = 1; std::filesystem::exists(unused, error); ++number)
    unused = fmt::format("{}.{}", path.string(), number);
  return unused;
}

Status MakeFolders(const Path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  return FromErrorCode(error, "create the folder", path);
}

StatusOr<int64_t> FreeBytes(const Path& path) {
  std::error_code error;
  const std::filesystem::space_info space = std::filesystem::space(path, error);
  HS_RETURN_IF_ERROR(FromErrorCode(error, "find the free space in", path));
  // Some network and FUSE file systems report no size at all.
  if (space.capacity == 0) return INT64_MAX;
  return static_cast<int64_t>(std::min<uintmax_t>(space.available, INT64_MAX));
}

Status SyncFolder(const Path& path) {
  HS_ASSIGN_OR_RETURN(File folder, File::Open(path, O_RDONLY | O_DIRECTORY));
  return folder.Sync();
}

Status SyncTree(const Path& path) {
  HS_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(path));
  for (const std::string& name : names) {
    if (std::error_code error; std::filesystem::is_directory(path / name, error)) {
      HS_RETURN_IF_ERROR(SyncTree(path / name));
      continue;
    }
    HS_ASSIGN_OR_RETURN(File file, File::OpenToRead(path / name));
    HS_RETURN_IF_ERROR(file.Sync());
  }
  return SyncFolder(path);
}

Status RemoveTree(const Path& path) {
  std::error_code error;
  std::filesystem::remove_all(path, error);
  return FromErrorCode(error, "remove", path);
}

StatusOr<std::vector<std::string>> ListFolder(const Path& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error != std::errc::no_such_file_or_directory) {
    HS_RETURN_IF_ERROR(FromErrorCode(error, "list", path));
  }
  std::ranges::sort(names);
  return names;
}

Status MoveIntoPlace(const Path& from, const Path& to) {
  HS_RETURN_IF_ERROR(SyncFolder(from));
  // An exchange leaves no moment at which `to` is missing. It fails if there is no `to` yet, and on
  // file systems that lack it, such as NFS.
  if (renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_EXCHANGE) != 0) {
    HS_RETURN_IF_ERROR(RemoveTree(to));
    HS_RETURN_IF_ERROR(FromResult(rename(from.c_str(), to.c_str()), "move a folder to", to));
  }
  HS_RETURN_IF_ERROR(SyncFolder(FolderOf(to)));
  return RemoveTree(from);
}

Status MoveFilesInto(const Path& from, const Path& to) {
  HS_RETURN_IF_ERROR(MakeFolders(to));
  HS_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(from));
  for (const std::string& name : names) {
    HS_RETURN_IF_ERROR(
        FromResult(rename((from / name).c_str(), (to / name).c_str()), "move a file to", to));
  }
  HS_RETURN_IF_ERROR(SyncFolder(to));
  return SyncFolder(FolderOf(to));
}

}  // namespace halfstep
