#pragma once

#include <deque>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "common/arithmetic.h"
#include "common/safetensors.h"

namespace halfstep {

// The tensors of some safetensors files, read as FP32 a piece at a time. It keeps the files open. A
// tensor may lie in parts, each under PartName.
class StoredTensors {
 public:
  static StatusOr<StoredTensors> Open(std::span<const Path> files);
  // For the elements from `first` on, in one row.
  static std::string PartName(const std::string& name, std::span<const int64_t> shape,
                              int64_t first);

  std::vector<std::string> Names() const;
  bool Has(const std::string& name) const { return tensors_.contains(name); }
  // Of a tensor that it has. Refuses one that is not F32, F16 or BF16, or lacks a part.
  StatusOr<std::vector<int64_t>> ShapeOf(const std::string& name) const;
  // Of one that ShapeOf accepts: its elements from `first` on.
  Status Read(const std::string& name, int64_t first, std::span<float> out) const;
  // The places in `files` of those that such a read would touch.
  std::vector<size_t> FilesOf(const std::string& name, Range elements) const;

 private:
  struct Part {
    size_t file = 0;
    const SafetensorsReader::Entry* entry = nullptr;

    int64_t elements() const { return entry->info.bytes() / SizeOf(entry->info.dtype); }
  };
  struct Stored {
    std::vector<int64_t> shape;
    std::map<int64_t, Part> parts;  // By their first elements.
    Status status;
  };

  void Add(size_t file, const SafetensorsReader::Entry& entry);

  std::deque<SafetensorsReader> readers_;
  std::map<std::string, Stored> tensors_;
};

}  // namespace halfstep
