#include "worker/io/stored_tensors.h"

#include <algorithm>

#include "common/float16.h"
#include "common/text_reader.h"

namespace halfstep {

StatusOr<StoredTensors> StoredTensors::Open(std::span<const Path> files) {
  StoredTensors tensors;
  for (const Path& path : files) {
    HS_ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
    HS_ASSIGN_OR_RETURN(const std::string head, file.Head(64));
    if (IsLfsPointer(head)) return CheckIsText(path, head);
    HS_ASSIGN_OR_RETURN(SafetensorsReader reader,
                        SafetensorsReader::Open(path, SafetensorsReader::OtherTypes::kList));
    for (const auto& [name, entry] : reader.entries())
      tensors.places_[name] = tensors.readers_.size();
    for (const auto& [name, type] : reader.others())
      tensors.places_[name] = tensors.readers_.size();
    tensors.readers_.push_back(std::move(reader));
  }
  return tensors;
}

std::vector<std::string> StoredTensors::Names() const {
  std::vector<std::string> names;
  names.reserve(places_.size());
  for (const auto& [name, place] : places_) names.push_back(name);
  return names;
}

StatusOr<std::vector<int64_t>> StoredTensors::ShapeOf(const std::string& name) const {
  const SafetensorsReader& reader = readers_[places_.at(name)];
  const auto entry = reader.entries().find(name);
  if (entry != reader.entries().end() && IsFloat(entry->second.info.dtype))
    return entry->second.info.shape;
  return Invalid(
      "{} in {} is {}, but only F32, F16 and BF16 are read; use a model that is not quantised",
      name, reader.file().path().string(),
      entry == reader.entries().end() ? reader.others().at(name)
                                      : NameOf(entry->second.info.dtype));
}

Status StoredTensors::Read(const std::string& name, int64_t first, std::span<float> out) const {
  const SafetensorsReader& reader = readers_[places_.at(name)];
  const SafetensorsReader::Entry& entry = reader.entries().at(name);
  const DType dtype = entry.info.dtype;
  const int64_t offset = entry.file_offset + first * SizeOf(dtype);
  if (dtype == DType::kF32) return reader.file().ReadAt(offset, std::as_writable_bytes(out));
  std::vector<uint16_t> bits(out.size());
  HS_RETURN_IF_ERROR(reader.file().ReadAt(offset, std::as_writable_bytes(std::span(bits))));
  std::ranges::transform(bits, out.begin(), [&](uint16_t one) {
    return dtype == DType::kF16 ? FloatFromF16(one) : FloatFromBF16(one);
  });
  return OkStatus();
}

}  // namespace halfstep
