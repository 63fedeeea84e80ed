#pragma once

#include <deque>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "common/arithmetic.h"
#include "common/safetensors.h"

namespace halfstep {

// Reads the tensors of some safetensors files as FP32, a piece at a time, and keeps the files open.
// A tensor may lie in parts, each under its PartName.
class StoredTensors {
 public:
  // Opens `files` and reads their headers.
  static StatusOr<StoredTensors> Open(std::span<const Path> files);
  // Returns the stored name of the flat part of tensor `name` that starts at element `first`.
  static std::string PartName(const std::string& name, std::span<const int64_t> shape,
                              int64_t first);

  // Returns the names of the whole tensors, sorted.
  std::vector<std::string> Names() const;
  bool Has(const std::string& name) const { return tensors_.contains(name); }
  // Returns the shape of `name`, which must exist. Refuses a tensor that is not F32, F16 or BF16,
  // or lacks a part.
  StatusOr<std::vector<int64_t>> ShapeOf(const std::string& name) const;
  // Fills `out` with the elements of `name` from `first` on. ShapeOf must accept `name`.
  Status Read(const std::string& name, int64_t first, std::span<float> out) const;
  // Returns the indices, in Open's `files`, of the files that hold these `elements` of `name`.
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
