#include "common/safetensors.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <bit>

#include "common/arithmetic.h"
#include "common/checksum.h"

namespace halfstep {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr int64_t kLengthBytes = 8;
constexpr int64_t kHeaderLimitBytes = 100'000'000;  // The reference reader's limit.
constexpr int64_t kBlockBytes = 1 << 20;

std::string HeaderFor(std::span<const TensorInfo> tensors) {
  // `transformers` asks for the format. The producer tells a download which weights it may replace.
  Json header = {{"__metadata__", {{"format", "pt"}, {"producer", "halfstep"}}}};
  int64_t offset = 0;
  for (const TensorInfo& tensor : tensors) {
    header[tensor.name] = {{"dtype", NameOf(tensor.dtype)},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
  }
  std::string text = header.dump();
  text.resize(RoundUp(std::ssize(text), 8), ' ');
  return text;
}

template <typename... Args>
Status Malformed(fmt::format_string<Args...> format, Args&&... args) {
  return Error(StatusCode::kDataLoss, format, std::forward<Args>(args)...);
}

StatusOr<std::vector<int64_t>> Sizes(const Json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return Malformed("it has no list `{}`", key);
  std::vector<int64_t> sizes;
  for (const Json& item : *list) {
    if (!item.is_number_unsigned() || item.get<int64_t>() < 0) {
      return Malformed("`{}` holds something other than sizes", key);
    }
    sizes.push_back(item.get<int64_t>());
  }
  return sizes;
}

StatusOr<DType> DTypeOf(const Json& entry) {
  const auto name = entry.find("dtype");
  if (name == entry.end() || !name->is_string()) return Malformed("it has no `dtype`");
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16, DType::kI32, DType::kI64}) {
    if (*name == NameOf(dtype)) return dtype;
  }
  return Malformed("its type {} is not supported", name->get<std::string>());
}

StatusOr<SafetensorsReader::Entry> ParseEntry(const std::string& name, const Json& entry,
                                              Range data) {
  TensorInfo info{.name = name};
  HS_ASSIGN_OR_RETURN(info.dtype, DTypeOf(entry));
  HS_ASSIGN_OR_RETURN(info.shape, Sizes(entry, "shape"));
  HS_ASSIGN_OR_RETURN(const std::vector<int64_t> offsets, Sizes(entry, "data_offsets"));
  int64_t bytes = SizeOf(info.dtype);
  for (const int64_t size : info.shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) return Malformed("its shape is too large");
  }
  if (offsets.size() != 2 || offsets[1] - offsets[0] != bytes) {
    return Malformed("its offsets do not match its shape");
  }
  if (offsets[1] > data.size()) return Malformed("the file is cut short before its end");
  return SafetensorsReader::Entry{std::move(info), data.begin + offsets[0]};
}

}  // namespace

int64_t TensorInfo::bytes() const {
  int64_t total = SizeOf(dtype);
  for (const int64_t size : shape) total *= size;
  return total;
}

StatusOr<WrittenFile> WriteSafetensors(const Path& path, std::span<const TensorInfo> tensors,
                                       const TensorSource& source) {
  HS_ASSIGN_OR_RETURN(File file, File::Create(path));
  Checksum checksum;
  int64_t size = 0;
  const auto write = [&](std::span<const std::byte> bytes) {
    checksum.Add(bytes);
    size += std::ssize(bytes);
    return file.Write(bytes);
  };
  const std::string header = HeaderFor(tensors);
  const uint64_t length = header.size();
  HS_RETURN_IF_ERROR(write(std::as_bytes(std::span(&length, 1))));
  HS_RETURN_IF_ERROR(write(std::as_bytes(std::span(header))));
  std::vector<std::byte> buffer(kBlockBytes);
  for (size_t index = 0; index < tensors.size(); ++index) {
    const int64_t bytes = tensors[index].bytes();
    for (int64_t offset = 0; offset < bytes; offset += kBlockBytes) {
      const std::span block = std::span(buffer).first(std::min(kBlockBytes, bytes - offset));
      HS_RETURN_IF_ERROR(source(index, offset, block));
      HS_RETURN_IF_ERROR(write(block));
    }
  }
  HS_RETURN_IF_ERROR(file.Sync());
  return WrittenFile{size, checksum.Hex()};
}

StatusOr<SafetensorsReader> SafetensorsReader::Open(const Path& path, OtherTypes others) {
  HS_ASSIGN_OR_RETURN(File file, File::OpenToRead(path));
  HS_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  int64_t length = 0;
  HS_RETURN_IF_ERROR(file.ReadAt(0, std::as_writable_bytes(std::span(&length, 1))));
  if (length < 0 || length > std::min(kHeaderLimitBytes, size - kLengthBytes)) {
    return Malformed("{} is cut short, or is not a safetensors file", path.string());
  }
  std::string text(length, ' ');
  HS_RETURN_IF_ERROR(file.ReadAt(kLengthBytes, std::as_writable_bytes(std::span(text))));
  const Json header = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) return Malformed("the header of {} is not a JSON object", path.string());

  SafetensorsReader reader(std::move(file));
  for (const auto& [name, value] : header.items()) {
    if (name == "__metadata__") continue;
    if (others == OtherTypes::kList && value.contains("dtype") && value["dtype"].is_string() &&
        !DTypeOf(value).ok()) {
      reader.others_[name] = value["dtype"];
      continue;
    }
    StatusOr<Entry> entry = ParseEntry(name, value, {kLengthBytes + length, size});
    if (!entry.ok()) {
      return Annotate(entry.status(), fmt::format("tensor {} of {}", name, path.string()));
    }
    reader.entries_.emplace(name, *std::move(entry));
  }
  return reader;
}

Status SafetensorsReader::Read(const Entry& entry, const Sink& sink) const {
  const int64_t bytes = entry.info.bytes();
  std::vector<std::byte> buffer(std::min(kBlockBytes, bytes));
  for (int64_t offset = 0; offset < bytes; offset += kBlockBytes) {
    const std::span block = std::span(buffer).first(std::min(kBlockBytes, bytes - offset));
    HS_RETURN_IF_ERROR(file_.ReadAt(entry.file_offset + offset, block));
    HS_RETURN_IF_ERROR(sink(offset, block));
  }
  return OkStatus();
}

}  // namespace halfstep
