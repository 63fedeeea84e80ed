#include "worker/engine/autograd/packed_weights.h"

#include <array>

namespace halfstep {

void PackedWeights::Reset(int64_t limit_bytes) {
  limit_bytes_ = limit_bytes;
  bytes_ = 0;
  copies_.clear();
  digests_ = {};
}

const std::byte* PackedWeights::Find(const Tensor& matrix, bool transposed) {
  const std::tuple<const std::byte*, int64_t, bool> key(matrix.data, matrix.rows, transposed);
  if (const auto found = copies_.find(key); found != copies_.end()) return found->second.data;
  const int64_t bytes = device_.backend().PackedBytes(matrix, transposed);
  if (bytes == 0 || bytes > limit_bytes_ - bytes_) return nullptr;
  if (!digests_) device_.Zero(digests_ = device_.Allocate(DType::kI64, 1, 2));
  const Array copy = device_.Allocate(DType::kI64, 1, CeilDiv(bytes, 8));
  if (!copy) return nullptr;
  device_.Zero(copy);  // The digest reads the gaps too.
  device_.backend().Pack(matrix, transposed, copy.data);
  device_.Run(kernels::Digest{.words = copy, .sum = digests_.Columns({0, 1})});
  bytes_ += bytes;
  return copies_.emplace(key, copy).first->second.data;
}

StatusOr<uint64_t> PackedWeights::Drift() {
  if (copies_.empty()) return 0;
  const Tensor now = digests_.Columns({1, 2});
  device_.Zero(now);
  for (const auto& [key, copy] : copies_) device_.Run(kernels::Digest{.words = copy, .sum = now});
  std::array<uint64_t, 2> digests{};
  HS_RETURN_IF_ERROR(device_.Download(digests_, std::as_writable_bytes(std::span(digests))));
  return digests[1] - digests[0];
}

}  // namespace halfstep
