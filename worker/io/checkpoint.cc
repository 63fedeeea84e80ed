#include "worker/io/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "common/checksum.h"
#include "common/job/folder.h"
#include "common/safetensors.h"
#include "common/text.h"

namespace halfstep {
namespace {

// The elements that these bytes of a file's tensor stand for.
Tensor PartOf(const Tensor& row, int64_t offset, size_t bytes) {
  return row.Columns({offset / 4, (offset + static_cast<int64_t>(bytes)) / 4});
}

Status UploadFloats(Device& device, std::span<const std::byte> from, const Tensor& to) {
  if (to.dtype == DType::kF32) {
    device.Upload(from, to);
    return device.status();
  }
  for (size_t at = 0; at < from.size(); at += sizeof(float)) {
    float value = 0;
    std::memcpy(&value, &from[at], sizeof(float));
    if (std::isfinite(value) && !FitsIn(to.dtype, std::abs(value))) {
      return Invalid(
          "it holds {:g}, which is too large for FP16; use a precision.recipe with FP32 masters",
          value);
    }
  }
  device.Run(kernels::Axpby{.x = device.UploadRow(DType::kF32, from), .out = to});
  return device.status();
}

Status Verify(const Path& path, const v1::Shard& shard) {
  const StatusOr<File> file = File::OpenToRead(path);
  if (absl::IsNotFound(file.status()))
    return Error(StatusCode::kDataLoss, "{} is missing", path.string());
  HS_RETURN_IF_ERROR(file.status());
  HS_ASSIGN_OR_RETURN(const int64_t size, file->Size());
  if (size != shard.size_bytes()) {
    return Error(StatusCode::kDataLoss, "{} has {} bytes, but was written with {}", path.string(),
                 size, shard.size_bytes());
  }
  HS_ASSIGN_OR_RETURN(const std::string checksum, ChecksumOf(*file));
  if (checksum == shard.xxh3()) return OkStatus();
  return Error(StatusCode::kDataLoss, "{} is damaged: its checksum is not the manifest's",
               path.string());
}

}  // namespace

Status DownloadAsFloats(Device& device, const Tensor& from, std::span<std::byte> to) {
  if (from.dtype == DType::kF32 && from.dense()) return device.Download(from, to);
  const Array wide = device.Allocate(DType::kF32, from.rows, from.columns);
  device.Run(kernels::Axpby{.x = from, .out = wide});
  return device.Download(wide, to);
}

StatusOr<WrittenFile> WriteIfThereIsRoom(const Path& path, std::span<const TensorInfo> tensors,
                                         const TensorSource& source) {
  constexpr int64_t kSpareBytes = 1 << 20;
  int64_t bytes = 0;
  for (const TensorInfo& tensor : tensors) bytes += tensor.bytes();
  HS_RETURN_IF_ERROR(MakeFolders(path.parent_path()));
  if (const int64_t free = FreeBytes(path.parent_path()).value_or(INT64_MAX);
      free < bytes + kSpareBytes) {
    return Error(StatusCode::kResourceExhausted, "the disk is full: {} takes {}, and {} is free",
                 path.string(), FormatBytes(static_cast<double>(bytes)),
                 FormatBytes(static_cast<double>(free)));
  }
  return WriteSafetensors(path, tensors, source);
}

CheckpointShare::CheckpointShare(Device& device, std::span<const NamedTensor> tensors, int rank,
                                 int ranks)
    : device_(device), rank_(rank) {
  // Each tensor goes to the rank that has the least so far.
  std::vector<int64_t> loads(ranks);
  for (const NamedTensor& tensor : tensors) {
    const auto lightest = std::ranges::min_element(loads);
    *lightest += tensor.data.elements();
    if (lightest - loads.begin() == rank) tensors_.push_back(tensor);
  }
}

int64_t CheckpointShare::bytes() const {
  int64_t total = 0;
  for (const NamedTensor& tensor : tensors_) total += 4 * tensor.data.elements();
  return total;
}

Status CheckpointShare::Detach() {
  constexpr int64_t kBlockBytes = 16 << 20;  // Bounds what widening takes on the device.
  HS_ASSIGN_OR_RETURN(HostBuffer copy, HostBuffer::Allocate(bytes()));
  std::span<std::byte> rest = copy.bytes();
  for (const NamedTensor& tensor : tensors_) {
    const int64_t size = 4 * tensor.data.elements();
    for (int64_t offset = 0; offset < size; offset += kBlockBytes) {
      const std::span block = rest.subspan(offset, std::min(kBlockBytes, size - offset));
      HS_RETURN_IF_ERROR(
          DownloadAsFloats(device_, PartOf(tensor.data, offset, block.size()), block));
    }
    rest = rest.subspan(size);
  }
  copy_ = std::move(copy);
  return OkStatus();
}

StatusOr<std::vector<v1::Shard>> CheckpointShare::Write(const Path& folder,
                                                        std::atomic<int64_t>& activity) const {
  if (tensors_.empty()) return std::vector<v1::Shard>();
  std::span<const std::byte> rest = copy_.bytes();
  const auto source = [&](size_t index, int64_t offset, std::span<std::byte> out) {
    ++activity;
    if (rest.empty())
      return DownloadAsFloats(device_, PartOf(tensors_[index].data, offset, out.size()), out);
    std::memcpy(out.data(), rest.data(), out.size());
    rest = rest.subspan(out.size());
    return OkStatus();
  };
  v1::Shard shard;
  shard.set_file(fmt::format("shard-{:05}.safetensors", rank_));
  std::vector<TensorInfo> infos;
  infos.reserve(tensors_.size());
  for (const NamedTensor& tensor : tensors_)
    infos.push_back({tensor.name, DType::kF32, tensor.shape});
  HS_ASSIGN_OR_RETURN(const WrittenFile written,
                      WriteIfThereIsRoom(folder / shard.file(), infos, source));
  shard.set_size_bytes(written.size_bytes);
  shard.set_xxh3(written.checksum);
  return std::vector{shard};
}

StatusOr<int64_t> LoadTensors(Device& device, std::span<const NamedTensor> tensors,
                              const Path& path) {
  HS_ASSIGN_OR_RETURN(const SafetensorsReader reader, SafetensorsReader::Open(path));
  int64_t loaded = 0;
  for (const NamedTensor& tensor : tensors) {
    const auto entry = reader.entries().find(tensor.name);
    if (entry == reader.entries().end()) continue;
    const TensorInfo& info = entry->second.info;
    if (info.dtype != DType::kF32 || info.shape != tensor.shape) {
      return Error(StatusCode::kDataLoss, "{} in {} is {} [{}], but the model's is {} [{}]",
                   tensor.name, path.string(), NameOf(info.dtype), fmt::join(info.shape, ", "),
                   NameOf(DType::kF32), fmt::join(tensor.shape, ", "));
    }
    HS_RETURN_IF_ERROR(
        reader.Read(entry->second, [&](int64_t offset, std::span<const std::byte> bytes) {
          return Annotate(UploadFloats(device, bytes, PartOf(tensor.data, offset, bytes.size())),
                          tensor.name);
        }));
    ++loaded;
  }
  return loaded;
}

StatusOr<std::vector<Path>> VerifyCheckpoint(const Path& folder) {
  HS_ASSIGN_OR_RETURN(const v1::Manifest manifest, ReadManifest(folder));
  std::vector<Path> files;
  for (const v1::Shard& shard : manifest.shards())
    HS_RETURN_IF_ERROR(Verify(files.emplace_back(folder / shard.file()), shard));
  return files;
}

Status LoadCheckpoint(Device& device, std::span<const NamedTensor> tensors, const Path& folder) {
  HS_ASSIGN_OR_RETURN(const std::vector<Path> files, VerifyCheckpoint(folder));
  int64_t loaded = 0;
  for (const Path& file : files) {
    HS_ASSIGN_OR_RETURN(const int64_t count, LoadTensors(device, tensors, file));
    loaded += count;
  }
  if (loaded == std::ssize(tensors)) return OkStatus();
  return Error(StatusCode::kDataLoss, "{} holds {} of the job's {} tensors", folder.string(),
               loaded, tensors.size());
}

}  // namespace halfstep
