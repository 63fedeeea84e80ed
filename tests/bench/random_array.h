#pragma once

#include <algorithm>
#include <vector>

#include "kernels/device.h"

namespace halfstep {

// Normal values. A large array repeats its first rows.
inline Array Random(Device& device, DType dtype, int64_t rows, int64_t columns) {
  constexpr int64_t kMaxDraws = 1 << 22;
  const int64_t block_columns = std::min(columns, kMaxDraws);
  const int64_t block_rows = std::min(rows, kMaxDraws / block_columns);
  std::vector<float> values(block_rows * block_columns);
  FillNormal(1, 0, 1, values);
  const Array block = device.Allocate(DType::kF32, block_rows, block_columns);
  device.Upload(std::as_bytes(std::span(values)), block);
  Array array = device.AllocatePadded(dtype, rows, columns);
  for (int64_t r = 0; r < rows; r += block_rows) {
    for (int64_t c = 0; c < columns; c += block_columns) {
      const Tensor part = array.Rows({r, std::min(rows, r + block_rows)})
                              .Columns({c, std::min(columns, c + block_columns)});
      device.Run(
          kernels::Axpby{.x = block.Rows({0, part.rows}).Columns({0, part.columns}), .out = part});
    }
  }
  return array;
}

}  // namespace halfstep
