#include "worker/engine/pipeline/staged_batch.h"

#include <algorithm>

namespace halfstep {

template <typename T>
Tensor StagedBatch::Row(const std::vector<T>& values) {
  if (values.empty()) return {};
  return arrays_.emplace_back(
      device_.UploadRow(sizeof(T) == 8 ? DType::kI64 : DType::kI32, std::span(values)));
}

kernels::Sequences StagedBatch::Upload(const std::vector<int32_t>& offsets) {
  int32_t longest = 0;
  for (size_t i = 1; i < offsets.size(); ++i)
    longest = std::max(longest, offsets[i] - offsets[i - 1]);
  return {Row(offsets), longest};
}

Tokens StagedBatch::Upload(const HostTokens& host) {
  if (host.ids.empty()) return {};
  return {Row(host.ids), Row(host.positions), Row(host.keys), Upload(host.offsets),
          std::ranges::max(host.positions) + 1};
}

Batch StagedBatch::Upload(const HostBatch& host) {
  Release();
  Batch batch{.tokens = Upload(host.tokens),
              .types = Row(host.types),
              .source = Upload(host.source),
              .scored = Row(host.scored),
              .targets = Row(host.targets)};
  batch.readers = batch.tokens.sequences;
  return batch;
}

}  // namespace halfstep
