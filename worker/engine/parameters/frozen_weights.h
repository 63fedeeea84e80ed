#pragma once

#include <optional>
#include <vector>

#include "common/checksum.h"
#include "common/random.h"
#include "worker/engine/parameters/parameter_layout.h"
#include "worker/engine/parameters/weight_source.h"

namespace halfstep {

// The parameters that are not trained. The device holds one copy, in the type that matrix products
// read; only vectors have an FP32 one too. Their source keeps the exact values.
class FrozenWeights {
 public:
  FrozenWeights(Device& device, std::vector<ParameterLayout::Placement> parameters)
      : device_(device), parameters_(std::move(parameters)) {}

  int64_t bytes() const { return weights_.bytes() + vectors_.bytes(); }
  // After Use: a hash of the exact values of the primary ones. Those of all stages add up to the
  // whole model's, which is 0 if nothing is frozen.
  uint64_t fingerprint() const { return fingerprint_.value_or(0); }

  // Reads them again if they are not in this type. Running out of memory is left to the device's
  // status.
  Status Use(DType dtype, const WeightSource& source);
  // Waits for the device. 0 unless a bit has changed since they were read.
  StatusOr<uint64_t> Drift();

 private:
  StatusOr<uint64_t> Digest();

  Device& device_;
  const std::vector<ParameterLayout::Placement> parameters_;
  Array weights_;
  Array vectors_;
  bool loaded_ = false;
  std::optional<uint64_t> fingerprint_;
  uint64_t digest_ = 0;
};

// What a frozen parameter adds to a fingerprint, given the checksum of its exact values.
inline uint64_t FingerprintTerm(const Parameter& parameter, const Checksum& values) {
  return ChildKey(ChildKey(0, parameter.name), values.Hex());
}

// The fingerprint that FrozenWeights would give for the whole model. It reads all frozen weights.
StatusOr<uint64_t> ReadFrozenFingerprint(const Model& model, const WeightSource& source);

// Waits for the device. A hash of buffers whose sizes are multiples of 8 bytes.
StatusOr<uint64_t> DigestOf(Device& device, std::span<const Tensor> buffers);

}  // namespace halfstep
