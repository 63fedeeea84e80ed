#pragma once

#include "kernels/tensor.h"

namespace halfstep::cpu {

// Asks for the cache lines of a tensor a few rows at a time, so that they arrive while the tiles in
// between are computed. The hardware does not see a stride this long coming.
class Prefetcher {
 public:
  Prefetcher() = default;
  // Covers `tensor`, which may be left out, in so many calls of Advance.
  Prefetcher(const Tensor& tensor, int64_t portions)
      : data_(tensor.data),
        row_bytes_(tensor.columns * SizeOf(tensor.dtype)),
        stride_bytes_(tensor.stride * SizeOf(tensor.dtype)),
        rows_(tensor ? tensor.rows : 0),
        portions_(portions) {}

  [[gnu::always_inline]] void Advance() {
    for (credit_ += rows_; credit_ >= portions_ && row_ < rows_; credit_ -= portions_) {
      const std::byte* row = data_ + row_++ * stride_bytes_;
      for (int64_t offset = 0; offset < row_bytes_; offset += 64)
        __builtin_prefetch(row + offset, 0, 2);
      __builtin_prefetch(row + row_bytes_ - 1, 0, 2);
    }
  }

 private:
  const std::byte* data_ = nullptr;
  int64_t row_bytes_ = 0;
  int64_t stride_bytes_ = 0;
  int64_t rows_ = 0;
  int64_t portions_ = 1;
  int64_t row_ = 0;
  int64_t credit_ = 0;
};

}  // namespace halfstep::cpu
