// The safetensors format: an 8-byte length, a JSON header, then the tensors' bytes. Both directions
// stream, so neither holds a whole tensor.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "common/dtype.h"
#include "common/files.h"

namespace halfstep {

struct TensorInfo {
  std::string name;
  DType dtype = DType::kF32;
  std::vector<int64_t> shape;

  int64_t bytes() const;
};

struct WrittenFile {
  int64_t size_bytes = 0;
  std::string checksum;
};

// Fills `out` with the bytes of tensor number `index` from `offset` on. Calls come in order.
using TensorSource = std::function<Status(size_t index, int64_t offset, std::span<std::byte> out)>;

// Writes and syncs the file.
StatusOr<WrittenFile> WriteSafetensors(const Path& path, std::span<const TensorInfo> tensors,
                                       const TensorSource& source);

class SafetensorsReader {
 public:
  struct Entry {
    TensorInfo info;
    int64_t file_offset = 0;
  };
  using Sink = std::function<Status(int64_t offset, std::span<const std::byte> bytes)>;

  // What to do about a tensor of a type that is no DType.
  enum class OtherTypes : uint8_t { kRefuse, kList };

  // kDataLoss if the header is malformed or does not fit the file.
  static StatusOr<SafetensorsReader> Open(const Path& path,
                                          OtherTypes others = OtherTypes::kRefuse);

  const File& file() const { return file_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }
  // The names of those tensors, with their types.
  const std::map<std::string, std::string>& others() const { return others_; }

  // Hands the tensor's bytes to `sink` in order, a whole number of elements at a time.
  Status Read(const Entry& entry, const Sink& sink) const;

 private:
  explicit SafetensorsReader(File file) : file_(std::move(file)) {}

  File file_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, std::string> others_;
};

}  // namespace halfstep
