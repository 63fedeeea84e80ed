#pragma once

#include <vector>

#include "worker/data/dataset.h"
#include "worker/engine/nn/model.h"

namespace halfstep {

// The device's copy of a HostBatch.
class StagedBatch {
 public:
  explicit StagedBatch(Device& device) : device_(device) {}

  // The result views memory that lasts until the next call of either.
  Batch Upload(const HostBatch& host);
  void Release() { arrays_.clear(); }

  // For sequences of other lengths than the batch's own. It lasts as long as the batch.
  kernels::Sequences Upload(const std::vector<int32_t>& offsets);

 private:
  template <typename T>
  Tensor Row(const std::vector<T>& values);
  Tokens Upload(const HostTokens& host);

  Device& device_;
  std::vector<Array> arrays_;
};

inline Tape::RowCounts RowCountsOf(const Batch& batch) {
  return {batch.tokens.ids.columns, batch.source.ids.columns, batch.scored.columns};
}

}  // namespace halfstep
