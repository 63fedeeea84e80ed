#pragma once

#include <algorithm>

#include "kernels/tensor.h"

namespace halfstep::cpu {

// Asks for the cache lines of a tensor a few rows at a time, so that they arrive while the tiles in
// between are computed. The hardware does not see a stride this long coming.
class Prefetcher {
 public:
  Prefetcher() = default;
  // Covers `tensor`, which may be left out, in so many calls of Advance.
  Prefetcher(const Tensor& tensor, int64_t portions) {
    if (!tensor) return;
    stride_bytes_ = tensor.stride * SizeOf(tensor.dtype);
    // Rows that start at different places in their lines may all need one line more.
    const auto offset = static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data) % kLineBytes);
    row_bytes_ = tensor.columns * SizeOf(tensor.dtype) +
                 (stride_bytes_ % kLineBytes == 0 ? offset : kLineBytes - 1);
    next_ = tensor.data;
    rows_left_ = tensor.rows;
    pace_ = CeilDiv(tensor.rows * kWholeRow, std::max<int64_t>(portions, 1));
  }

  // Returns whether any rows are left.
  [[gnu::always_inline]] bool Advance() {
    credit_ += pace_;
    if (credit_ < kWholeRow) return rows_left_ > 0;
    const int64_t rows = std::min(rows_left_, credit_ / kWholeRow);
    credit_ %= kWholeRow;
    for (int64_t offset = 0; offset < row_bytes_; offset += kLineBytes) {
      for (int64_t r = 0; r < rows; ++r)
        __builtin_prefetch(next_ + r * stride_bytes_ + offset, 0, 2);
    }
    rows_left_ -= rows;
    next_ += rows * stride_bytes_;
    return rows_left_ > 0;
  }

 private:
  static constexpr int64_t kLineBytes = 64;
  static constexpr int64_t kWholeRow = 1 << 16;

  const std::byte* next_ = nullptr;
  int64_t row_bytes_ = 0;
  int64_t stride_bytes_ = 0;
  int64_t rows_left_ = 0;
  int64_t pace_ = 0;  // Rows for each call, in units of 1 / kWholeRow, as is the next.
  int64_t credit_ = 0;
};

}  // namespace halfstep::cpu
