#pragma once

#include <cstddef>
#include <cstdint>

#include "common/arithmetic.h"
#include "common/dtype.h"

namespace halfstep {

// A view of a row-major matrix in a device's memory; a vector is one row. A view owns nothing. A
// default-constructed one stands for an optional argument that is left out.
struct Tensor {
  std::byte* data = nullptr;
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;  // Elements from one row to the next.

  // Returns a view of `data` with no gaps between its rows.
  static constexpr Tensor Dense(std::byte* data, DType dtype, int64_t rows, int64_t columns) {
    return {data, dtype, rows, columns, columns};
  }

  constexpr explicit operator bool() const { return data != nullptr; }
  // Returns whether the rows follow each other with no gaps.
  constexpr bool dense() const { return rows <= 1 || stride == columns; }
  constexpr int64_t elements() const { return rows * columns; }
  // Returns the size of the elements, without any gaps between rows.
  constexpr int64_t bytes() const { return elements() * SizeOf(dtype); }

  // Returns the address of an element, or null for a tensor that is left out.
  constexpr std::byte* At(int64_t row, int64_t column = 0) const {
    return data == nullptr ? nullptr : data + (row * stride + column) * SizeOf(dtype);
  }
  // Returns the address of `row` as a T*, with no check of the type.
  template <typename T>
  T* RowAs(int64_t row = 0) const {
    return reinterpret_cast<T*>(At(row));
  }

  // Returns a view of the rows in `range`, with no check of bounds. A left-out tensor stays left
  // out.
  constexpr Tensor Rows(Range range) const {
    return {At(range.begin), dtype, range.size(), columns, stride};
  }
  // Returns a view of the columns in `range`, with no check of bounds.
  constexpr Tensor Columns(Range range) const {
    return {At(0, range.begin), dtype, rows, range.size(), stride};
  }
};

}  // namespace halfstep
