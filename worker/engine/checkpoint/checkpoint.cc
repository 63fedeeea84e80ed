#include "worker/engine/checkpoint/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>

#include "common/checksum.h"
#include "common/safetensors.h"
#include "common/storage/folder.h"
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

Status CheckSize(const Path& path, const store::v1::Shard& shard) {
  const StatusOr<File> file = File::OpenToRead(path);
  if (absl::IsNotFound(file.status()))
    return Error(StatusCode::kDataLoss, "{} is missing", path.string());
  HS_RETURN_IF_ERROR(file.status());
  HS_ASSIGN_OR_RETURN(const int64_t size, file->Size());
  if (size != shard.size_bytes()) {
    return Error(StatusCode::kDataLoss, "{} has {} bytes, but was written with {}", path.string(),
                 size, shard.size_bytes());
  }
  return OkStatus();
}

Status Verify(const Path& path, const store::v1::Shard& shard,
              const std::function<void()>& progress) {
  HS_ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  HS_ASSIGN_OR_RETURN(const std::string checksum, ChecksumOf(file, progress));
  if (checksum == shard.xxh3()) return OkStatus();
  return Error(StatusCode::kDataLoss, "{} is damaged: its checksum is not the manifest's",
               path.string());
}

StatusOr<StoredTensors> OpenShards(const Path& folder, const store::v1::Manifest& manifest) {
  std::vector<Path> files;
  for (const store::v1::Shard& shard : manifest.shards())
    HS_RETURN_IF_ERROR(CheckSize(files.emplace_back(folder / shard.file()), shard));
  StatusOr<StoredTensors> stored = StoredTensors::Open(files);
  return absl::IsInvalidArgument(stored.status()) ? absl::DataLossError(Message(stored.status()))
                                                  : std::move(stored);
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

CheckpointShare::CheckpointShare(Device& device, std::span<const NamedTensor> tensors, int copy,
                                 int copies, int rank)
    : device_(device), rank_(rank) {
  // Each tensor goes to the copy that has the least so far.
  std::vector<int64_t> loads(copies);
  for (const NamedTensor& tensor : tensors) {
    if (!tensor.primary) continue;
    const auto lightest = std::ranges::min_element(loads);
    *lightest += tensor.data.elements();
    if (lightest - loads.begin() == copy) tensors_.push_back(tensor);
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

StatusOr<std::vector<store::v1::Shard>> CheckpointShare::Write(
    const Path& folder, std::atomic<int64_t>& activity) const {
  if (tensors_.empty()) return std::vector<store::v1::Shard>();
  std::span<const std::byte> rest = copy_.bytes();
  const auto source = [&](size_t index, int64_t offset, std::span<std::byte> out) {
    ++activity;
    if (rest.empty())
      return DownloadAsFloats(device_, PartOf(tensors_[index].data, offset, out.size()), out);
    std::memcpy(out.data(), rest.data(), out.size());
    rest = rest.subspan(out.size());
    return OkStatus();
  };
  store::v1::Shard shard;
  shard.set_file(fmt::format("shard-{:05}.safetensors", rank_));
  std::vector<TensorInfo> infos;
  infos.reserve(tensors_.size());
  for (const NamedTensor& tensor : tensors_) {
    TensorInfo& info = infos.emplace_back(TensorInfo{tensor.name, DType::kF32, tensor.shape});
    if (info.bytes() != 4 * tensor.data.columns)
      info = {StoredTensors::PartName(tensor.name, tensor.shape, tensor.first),
              DType::kF32,
              {tensor.data.columns}};
  }
  HS_ASSIGN_OR_RETURN(const WrittenFile written,
                      WriteIfThereIsRoom(folder / shard.file(), infos, source));
  shard.set_size_bytes(written.size_bytes);
  shard.set_xxh3(written.checksum);
  return std::vector{shard};
}

Status LoadTensors(Device& device, std::span<const NamedTensor> tensors,
                   const StoredTensors& stored) {
  constexpr int64_t kBlockElements = 1 << 18;
  std::vector<float> values;
  for (const NamedTensor& tensor : tensors) {
    if (!stored.Has(tensor.name) ||
        stored.ShapeOf(tensor.name).value_or(std::vector<int64_t>()) != tensor.shape)
      return Error(StatusCode::kDataLoss, "it does not have the job's {} [{}]", tensor.name,
                   fmt::join(tensor.shape, ", "));
    for (int64_t done = 0; done < tensor.data.columns; done += kBlockElements) {
      values.resize(std::min(kBlockElements, tensor.data.columns - done));
      HS_RETURN_IF_ERROR(stored.Read(tensor.name, tensor.first + done, values));
      HS_RETURN_IF_ERROR(
          Annotate(UploadFloats(device, std::as_bytes(std::span(values)),
                                tensor.data.Columns({done, done + std::ssize(values)})),
                   tensor.name));
    }
  }
  return OkStatus();
}

StatusOr<StoredTensors> OpenCheckpoint(const Path& folder, const std::function<void()>& progress) {
  HS_ASSIGN_OR_RETURN(const store::v1::Manifest manifest, ReadManifest(folder));
  HS_ASSIGN_OR_RETURN(StoredTensors stored, OpenShards(folder, manifest));
  for (const store::v1::Shard& shard : manifest.shards())
    HS_RETURN_IF_ERROR(Verify(folder / shard.file(), shard, progress));
  return stored;
}

Status LoadCheckpoint(Device& device, std::span<const NamedTensor> tensors, const Path& folder) {
  HS_ASSIGN_OR_RETURN(const store::v1::Manifest manifest, ReadManifest(folder));
  HS_ASSIGN_OR_RETURN(const StoredTensors stored, OpenShards(folder, manifest));
  std::set<size_t> files;
  for (const NamedTensor& tensor : tensors) {
    if (!stored.Has(tensor.name)) continue;
    for (const size_t file :
         stored.FilesOf(tensor.name, {tensor.first, tensor.first + tensor.data.columns}))
      files.insert(file);
  }
  for (const size_t file : files) {
    const store::v1::Shard& shard = manifest.shards(static_cast<int>(file));
    HS_RETURN_IF_ERROR(Verify(folder / shard.file(), shard, [&] { device.NoteActivity(); }));
  }
  const Status status = LoadTensors(device, tensors, stored);
  return absl::IsDataLoss(status) ? Annotate(status, folder.string()) : status;
}

}  // namespace halfstep
