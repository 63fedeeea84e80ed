#include "worker/engine/parameters/frozen_weights.h"

#include <algorithm>
#include <cmath>

#include "common/checksum.h"

namespace halfstep {

StatusOr<uint64_t> DigestOf(Device& device, std::span<const Tensor> buffers) {
  const Array sum = device.Allocate(DType::kI64, 1, 1);
  device.Zero(sum);
  uint64_t key = 0;
  for (const Tensor& buffer : buffers) {
    key = ChildKey(key, "buffer");
    if (buffer.bytes() > 0)
      device.Run(kernels::Digest{Tensor::Dense(buffer.data, DType::kI64, 1, buffer.bytes() / 8),
                                 key, sum});
  }
  uint64_t digest = 0;
  HS_RETURN_IF_ERROR(device.Download(sum, std::as_writable_bytes(std::span(&digest, 1))));
  return digest;
}

StatusOr<uint64_t> ReadFrozenFingerprint(const Model& model, const WeightSource& source) {
  constexpr int64_t kBlockElements = 1 << 18;
  uint64_t fingerprint = 0;
  std::vector<float> values;
  for (const Parameter* parameter : model.parameters()) {
    if (!parameter->frozen) continue;
    Checksum checksum;
    for (int64_t first = 0; first < parameter->elements(); first += kBlockElements) {
      values.resize(std::min(kBlockElements, parameter->elements() - first));
      HS_RETURN_IF_ERROR(source.Read(*parameter, first, values));
      checksum.Add(std::as_bytes(std::span(values)));
    }
    fingerprint += FingerprintTerm(*parameter, checksum);
  }
  return fingerprint;
}

Status FrozenWeights::Use(DType dtype, const WeightSource& source) {
  if (parameters_.empty() || (loaded_ && weights_.dtype == dtype)) return OkStatus();
  loaded_ = false;
  packed_.Clear();
  weights_ = vectors_ = {};
  device_.Trim();
  int64_t size = 0;
  int64_t vector_size = 0;
  for (const auto& [parameter, range, primary] : parameters_) {
    size += parameter->footprint();
    vector_size += parameter->is_matrix() ? 0 : parameter->footprint();
  }
  weights_ = device_.Allocate(dtype, 1, size);
  vectors_ = device_.Allocate(DType::kF32, 1, vector_size);
  device_.Zero(weights_);
  device_.Zero(vectors_);

  uint64_t fingerprint = 0;
  size = vector_size = 0;
  for (const ParameterLayout::Placement& placement : parameters_) {
    Parameter* parameter = placement.parameter;
    Checksum checksum;
    parameter->packed = &packed_;
    parameter->weights =
        parameter->ViewIn(weights_, std::exchange(size, size + parameter->footprint()));
    HS_RETURN_IF_ERROR(source.Upload(
        device_, *parameter, 0, parameter->weights, [&](std::span<const float> values) {
          checksum.Add(std::as_bytes(values));
          const auto large = std::ranges::find_if(
              values, [&](float value) { return !FitsIn(dtype, std::abs(value)); });
          if (large == values.end()) return OkStatus();
          return Invalid(
              "the frozen {} holds {:g}, which is too large for {}; set precision.recipe to bf16 "
              "or fp32",
              parameter->name, *large, NameOf(dtype));
        }));
    if (placement.primary) fingerprint += FingerprintTerm(*parameter, checksum);
    if (parameter->is_matrix()) continue;
    parameter->master = parameter->ViewIn(
        vectors_, std::exchange(vector_size, vector_size + parameter->footprint()));
    HS_RETURN_IF_ERROR(source.Upload(device_, *parameter, 0, parameter->master));
  }
  const StatusOr<uint64_t> digest = Digest();
  if (!device_.status().ok()) return OkStatus();
  if (fingerprint_.value_or(fingerprint) != fingerprint)
    return Invalid(
        "model.pretrained was changed while the job was reading it; restore the folder, and "
        "resume");
  fingerprint_ = fingerprint;
  HS_ASSIGN_OR_RETURN(digest_, StatusOr(digest));
  loaded_ = true;
  return OkStatus();
}

StatusOr<uint64_t> FrozenWeights::Digest() {
  return DigestOf(device_, std::array<Tensor, 2>{weights_, vectors_});
}

StatusOr<uint64_t> FrozenWeights::Drift() {
  if (!loaded_) return 0;
  HS_ASSIGN_OR_RETURN(const uint64_t digest, Digest());
  HS_ASSIGN_OR_RETURN(const uint64_t of_copies, packed_.Drift());
  return digest - digest_ + of_copies;
}

}  // namespace halfstep
