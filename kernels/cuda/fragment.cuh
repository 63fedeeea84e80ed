// How the four warps of a flash attention block divide a product, and how a warp holds its part.
#pragma once

#include "kernels/cuda/meter.cuh"

namespace halfstep::cuda {

inline constexpr int kTileWarps = 4;
inline constexpr int kTileThreads = kTileWarps * kWarp;
inline constexpr int kWarpRows = 16;

// The calling warp's part of a block's kRows by kWidth results. With 64 rows, each warp has 16
// whole rows. With fewer, several warps have the same 16 rows and a slice of their columns each.
template <int kRows, int kWidth>
struct WarpPlace {
  static constexpr int kRowGroups = kRows / kWarpRows;
  static constexpr int kColumns = kWidth * kRowGroups / kTileWarps;

  static __device__ int FirstRow() {
    return static_cast<int>(threadIdx.x / kWarp % kRowGroups) * kWarpRows;
  }
  static __device__ int FirstColumn() {
    return kColumns == kWidth ? 0 : static_cast<int>(threadIdx.x / kWarp / kRowGroups) * kColumns;
  }
  // The first or the second of the calling lane's two rows.
  static __device__ int RowOf(int half) {
    return FirstRow() + static_cast<int>(threadIdx.x % kWarp / 4) + 8 * half;
  }
  // True for one of the threads that have a row, which writes what is kept for the row as a whole.
  static __device__ bool LeadsRow() { return threadIdx.x % 4 == 0 && FirstColumn() == 0; }
};

// A warp's 16 rows of FP32 sums. A lane has two of the rows, and two of every eight columns, as in
// the PTX ISA's "Matrix Fragments for mma.m16n8k16 with floating point type".
template <int kColumns>
struct Fragment {
  // Calls body(half, column, value) for this lane's elements; `half` says which of its rows.
  template <typename Body>
  __device__ void ForEach(Body body) {
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
#pragma unroll
      for (int e = 0; e < 4; ++e)
        body(e / 2, 8 * j + 2 * static_cast<int>(threadIdx.x % 4) + e % 2, values[j][e]);
    }
  }

  // Calls body(half, column, value, the same element of `other`) for this lane's elements.
  template <typename Body>
  __device__ void ForEach(Fragment& other, Body body) {
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        body(e / 2, 8 * j + 2 * static_cast<int>(threadIdx.x % 4) + e % 2, values[j][e],
             other.values[j][e]);
      }
    }
  }

  float values[kColumns / 8][4] = {};
};

// The rows of one head of one sequence, in global memory.
struct Strip {
  __device__ std::byte* At(int row, int column) const {
    return data + (row * stride + column) * (dtype == DType::kF32 ? 4 : 2);
  }
  __device__ bool Has(int row, int column) const { return row < rows && column < columns; }
  // A row past the end reads as zeros, and takes no writes.
  __device__ Row RowAt(int row) const {
    return {Tensor::Dense(At(row, 0), dtype, 1, row < rows ? columns : 0), 0};
  }

  std::byte* data;
  DType dtype;
  int rows;
  int columns;
  int64_t stride;
};

}  // namespace halfstep::cuda
