#include "worker/engine/checkpoint/stored_tensors.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <fmt/format.h>

#include <algorithm>

#include "common/float16.h"
#include "common/text_reader.h"

namespace halfstep {
namespace {

Status NotFloats(const std::string& name, const Path& path, const std::string& type) {
  return Invalid(
      "{} in {} is {}, but only F32, F16 and BF16 are read; use a model that is not quantised",
      name, path.string(), type);
}

}  // namespace

std::string StoredTensors::PartName(const std::string& name, std::span<const int64_t> shape,
                                    int64_t first) {
  return fmt::format("{}@{}@{}", name, fmt::join(shape, "@"), first);
}

StatusOr<StoredTensors> StoredTensors::Open(std::span<const Path> files) {
  StoredTensors tensors;
  for (const Path& path : files) {
    HS_ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
    HS_ASSIGN_OR_RETURN(const std::string head, file.Head(64));
    if (IsLfsPointer(head)) return CheckIsText(path.string(), head);
    HS_ASSIGN_OR_RETURN(SafetensorsReader opened,
                        SafetensorsReader::Open(path, SafetensorsReader::OtherTypes::kList));
    const SafetensorsReader& reader = tensors.readers_.emplace_back(std::move(opened));
    for (const auto& [name, entry] : reader.entries())
      tensors.Add(tensors.readers_.size() - 1, entry);
    for (const auto& [name, type] : reader.others())
      tensors.tensors_[name].status = NotFloats(name, path, type);
  }
  return tensors;
}

void StoredTensors::Add(size_t file, const SafetensorsReader::Entry& entry) {
  const TensorInfo& info = entry.info;
  const std::vector<std::string> words = absl::StrSplit(info.name, '@');
  std::vector<int64_t> numbers(words.size() - 1);
  bool is_part = numbers.size() > 1;
  for (size_t i = 0; i < numbers.size(); ++i)
    is_part = is_part && absl::SimpleAtoi(words[i + 1], &numbers[i]) && numbers[i] >= 0;
  Stored& stored = tensors_[is_part ? words[0] : info.name];
  stored.shape = is_part ? std::vector(numbers.begin(), numbers.end() - 1) : info.shape;
  stored.parts[is_part ? numbers.back() : 0] = {file, &entry};
  if (!IsFloat(info.dtype))
    stored.status = NotFloats(info.name, readers_[file].file().path(), NameOf(info.dtype));
}

std::vector<std::string> StoredTensors::Names() const {
  std::vector<std::string> names;
  names.reserve(tensors_.size());
  for (const auto& [name, stored] : tensors_) names.push_back(name);
  return names;
}

StatusOr<std::vector<int64_t>> StoredTensors::ShapeOf(const std::string& name) const {
  const Stored& stored = tensors_.at(name);
  HS_RETURN_IF_ERROR(stored.status);
  int64_t covered = 0;
  for (const auto& [first, part] : stored.parts)
    covered = first == covered ? covered + part.elements() : -1;
  double elements = 1;
  for (const int64_t size : stored.shape) elements *= static_cast<double>(size);
  if (static_cast<double>(covered) == elements) return stored.shape;
  return Error(StatusCode::kDataLoss, "the parts of {} do not make it up", name);
}

std::vector<size_t> StoredTensors::FilesOf(const std::string& name, Range elements) const {
  std::vector<size_t> files;
  for (const auto& [first, part] : tensors_.at(name).parts) {
    if (first < elements.end && first + part.elements() > elements.begin)
      files.push_back(part.file);
  }
  return files;
}

Status StoredTensors::Read(const std::string& name, int64_t first, std::span<float> out) const {
  const std::map<int64_t, Part>& parts = tensors_.at(name).parts;
  std::vector<uint16_t> bits;
  for (auto next = std::prev(parts.upper_bound(first)); !out.empty(); ++next) {
    const auto& [begin, part] = *next;
    const std::span some = out.first(std::min(std::ssize(out), begin + part.elements() - first));
    const DType dtype = part.entry->info.dtype;
    bits.resize(dtype == DType::kF32 ? 0 : some.size());
    HS_RETURN_IF_ERROR(readers_[part.file].file().ReadAt(
        part.entry->file_offset + (first - begin) * SizeOf(dtype),
        dtype == DType::kF32 ? std::as_writable_bytes(some)
                             : std::as_writable_bytes(std::span(bits))));
    std::ranges::transform(bits, some.begin(), [&](uint16_t one) {
      return dtype == DType::kF16 ? FloatFromF16(one) : FloatFromBF16(one);
    });
    first += std::ssize(some);
    out = out.subspan(some.size());
  }
  return OkStatus();
}

}  // namespace halfstep
