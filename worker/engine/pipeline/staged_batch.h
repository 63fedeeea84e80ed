#pragma once

#include <vector>

#include "worker/data/dataset.h"
#include "worker/engine/nn/model.h"

namespace halfstep {

// The device's copy of a HostBatch.
class StagedBatch {
 public:
  explicit StagedBatch(Device& device) : device_(device) {}

  // Copies `host` to the device. The result is valid until the next batch is uploaded, or Release.
  Batch Upload(const HostBatch& host);
  // Frees all that has been uploaded.
  void Release() { arrays_.clear(); }

  // Uploads `offsets` that divide rows otherwise than the batch does. They last as long as the
  // batch.
  kernels::Sequences Upload(const std::vector<int32_t>& offsets);

 private:
  template <typename T>
  Tensor Row(const std::vector<T>& values);
  Tokens Upload(const HostTokens& host);

  Device& device_;
  std::vector<Array> arrays_;
};

// Returns the numbers of tokens, source tokens and scored rows in `batch`, for Tape::Begin.
inline Tape::RowCounts RowCountsOf(const Batch& batch) {
  return {batch.tokens.ids.columns, batch.source.ids.columns, batch.scored.columns};
}

}  // namespace halfstep
