#pragma once

#include <optional>
#include <vector>

#include "common/checksum.h"
#include "common/random.h"
#include "worker/engine/autograd/packed_weights.h"
#include "worker/engine/parameters/parameter_layout.h"
#include "worker/engine/parameters/weight_source.h"

namespace halfstep {

// The parameters that are not trained. The device holds one copy, in the type that matrix products
// read; only vectors have an FP32 one too. Their source keeps the exact values.
class FrozenWeights {
 public:
  // The `parameters` come last declared first, as in a ParameterLayout. Stacked products read
  // neighbours in that order as one matrix.
  FrozenWeights(Device& device, std::vector<ParameterLayout::Placement> parameters)
      : device_(device), parameters_(std::move(parameters)), packed_(device) {}

  PackedWeights& packed() { return packed_; }

  // Returns the device memory that the frozen weights take.
  int64_t bytes() const { return weights_.bytes() + vectors_.bytes(); }
  // Returns, after Use, a hash of the exact values of the primary parameters. The stages' hashes
  // add up to the whole model's, which is 0 if nothing is frozen.
  uint64_t fingerprint() const { return fingerprint_.value_or(0); }

  // Loads the weights from `source` as `dtype`, unless they already are. Running out of memory
  // shows only in the device's status.
  Status Use(DType dtype, const WeightSource& source);
  // Waits for the device, and returns 0 unless a bit of the weights has changed since Use read
  // them.
  StatusOr<uint64_t> Drift();

 private:
  StatusOr<uint64_t> Digest();

  Device& device_;
  const std::vector<ParameterLayout::Placement> parameters_;
  Array weights_;
  Array vectors_;
  PackedWeights packed_;
  bool loaded_ = false;
  std::optional<uint64_t> fingerprint_;
  uint64_t digest_ = 0;
};

// Returns what a frozen `parameter` adds to a fingerprint, given the checksum of its exact
// `values`.
inline uint64_t FingerprintTerm(const Parameter& parameter, const Checksum& values) {
  return ChildKey(ChildKey(0, parameter.name), values.Hex());
}

// Reads all frozen weights of `model` from `source`, and returns the whole model's fingerprint.
StatusOr<uint64_t> ReadFrozenFingerprint(const Model& model, const WeightSource& source);

// Waits for `device`, and returns a hash of `buffers`, whose sizes are multiples of 8 bytes.
StatusOr<uint64_t> DigestOf(Device& device, std::span<const Tensor> buffers);

}  // namespace halfstep
