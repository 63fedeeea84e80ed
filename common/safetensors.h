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

// The name, type and shape of one tensor in a file.
struct TensorInfo {
  std::string name;
  DType dtype = DType::kF32;
  std::vector<int64_t> shape;

  // Returns the size of the tensor's data.
  int64_t bytes() const;
};

// The size and XXH3 checksum of a file that WriteSafetensors wrote.
struct WrittenFile {
  int64_t size_bytes = 0;
  std::string checksum;
};

// Fills `out` with the bytes of tensor number `index` from `offset` on. Calls come in order.
using TensorSource = std::function<Status(size_t index, int64_t offset, std::span<std::byte> out)>;

// Writes `tensors` to `path` with the bytes that `source` gives, and syncs the file.
StatusOr<WrittenFile> WriteSafetensors(const Path& path, std::span<const TensorInfo> tensors,
                                       const TensorSource& source);

// Holds one safetensors file open, and reads its tensors on demand.
class SafetensorsReader {
 public:
  // A tensor, and where in the file its data starts.
  struct Entry {
    TensorInfo info;
    int64_t file_offset = 0;
  };
  // Receives the `bytes` of a tensor that start at `offset` within the tensor.
  using Sink = std::function<Status(int64_t offset, std::span<const std::byte> bytes)>;

  // What to do about a tensor whose element type DType lacks, such as a boolean mask.
  enum class OtherTypes : uint8_t { kRefuse, kList };

  // Opens `path` and reads its header. Returns kDataLoss if the header is malformed or does not fit
  // the file.
  static StatusOr<SafetensorsReader> Open(const Path& path,
                                          OtherTypes others = OtherTypes::kRefuse);

  const File& file() const { return file_; }
  // Returns the file's tensors by name.
  const std::map<std::string, Entry>& entries() const { return entries_; }
  // Returns the names and types of the tensors that OtherTypes::kList passed over.
  const std::map<std::string, std::string>& others() const { return others_; }

  // Hands the bytes of `entry` to `sink` in order, a whole number of elements at a time.
  Status Read(const Entry& entry, const Sink& sink) const;

 private:
  explicit SafetensorsReader(File file) : file_(std::move(file)) {}

  File file_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, std::string> others_;
};

}  // namespace halfstep
