#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "common/safetensors.h"

namespace halfstep {

// The tensors of some safetensors files, read as FP32 a piece at a time. It keeps the files open.
class StoredTensors {
 public:
  static StatusOr<StoredTensors> Open(std::span<const Path> files);

  std::vector<std::string> Names() const;
  bool Has(const std::string& name) const { return places_.contains(name); }
  // Of a tensor that it has. Refuses one that is not F32, F16 or BF16.
  StatusOr<std::vector<int64_t>> ShapeOf(const std::string& name) const;
  // Of one that ShapeOf accepts: its elements from `first` on.
  Status Read(const std::string& name, int64_t first, std::span<float> out) const;

 private:
  std::vector<SafetensorsReader> readers_;
  std::map<std::string, size_t> places_;  // Among the readers.
};

}  // namespace halfstep
