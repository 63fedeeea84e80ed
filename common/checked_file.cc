#include "common/checked_file.h"

#include <sys/resource.h>
#include <xxhash.h>

#include <algorithm>

#include "common/arithmetic.h"

namespace halfstep {
namespace {

// A larger block takes less memory for its checksum, but makes each read longer. The checksums of a
// file take up to 1 MiB, or 64 MiB for each TiB.
int64_t BlockBytesFor(int64_t file_bytes) {
  return std::clamp<int64_t>(RoundUp(file_bytes >> 18, 4096), 4096, 64 << 10);
}

}  // namespace

StatusOr<CheckedFile> CheckedFile::Open(File file) {
  CheckedFile checked;
  Shared& shared = *(checked.shared_ = std::make_shared<Shared>());
  shared.path = file.path();
  HS_ASSIGN_OR_RETURN(shared.size, file.Size());
  shared.block_bytes = BlockBytesFor(shared.size);
  shared.checksums = std::vector<std::atomic<uint32_t>>(CeilDiv(shared.size, shared.block_bytes));
  rlimit descriptors{};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  if (static_cast<rlim_t>(file.descriptor()) < descriptors.rlim_cur / 2)
    shared.file = std::move(file);
  return checked;
}

Status CheckedFile::ReadUnchecked(int64_t offset, std::span<std::byte> out) const {
  if (shared_->file) return shared_->file->ReadAt(offset, out);
  HS_ASSIGN_OR_RETURN(const File file, File::OpenToRead(path()));
  return file.ReadAt(offset, out);
}

Status CheckedFile::Read(int64_t offset, std::span<std::byte> out) const {
  HS_CHECK(offset >= 0 && offset + std::ssize(out) <= size());
  const int64_t block_bytes = shared_->block_bytes;
  const int64_t first = offset / block_bytes * block_bytes;
  std::vector<std::byte> blocks(std::min(size(), RoundUp(offset + std::ssize(out), block_bytes)) -
                                first);
  if (const Status read = ReadUnchecked(first, blocks); !read.ok())
    return absl::IsDataLoss(read) ? Changed() : Invalid("{}", Message(read));
  for (int64_t at = 0; at < std::ssize(blocks); at += block_bytes) {
    const uint64_t hash = XXH3_64bits(&blocks[at], std::min(block_bytes, std::ssize(blocks) - at));
    const uint32_t checksum = static_cast<uint32_t>(hash) | 1;
    uint32_t known = 0;
    shared_->checksums[(first + at) / block_bytes].compare_exchange_strong(known, checksum);
    if (known != 0 && known != checksum) return Changed();
  }
  std::copy_n(blocks.begin() + (offset - first), out.size(), out.begin());
  return OkStatus();
}

StatusOr<std::string> CheckedFile::ReadUpTo(int64_t offset, int64_t count) const {
  std::string bytes(std::clamp<int64_t>(count, 0, size() - offset), '\0');
  HS_RETURN_IF_ERROR(Read(offset, std::as_writable_bytes(std::span(bytes))));
  return bytes;
}

}  // namespace halfstep
