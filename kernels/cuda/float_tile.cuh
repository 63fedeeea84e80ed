// Tiles of FP32 in shared memory, and their products by ordinary multiply-adds. They serve FP32
// attention, and the 16-bit attention that tensor cores cannot take.
//
// Scores are laid out as a Fragment says. The sums of AddWeighted are not: of every 32 columns, a
// lane has a whole pack, which it reads in 16-byte accesses and writes straight to global memory.
#pragma once

#include "kernels/cuda/fragment.cuh"

namespace halfstep::cuda {

inline constexpr int kQuadColumns = 4 * kPack;  // The packs of the four lanes that share a row.

// Rows are an odd multiple of 16 bytes apart, so that neighbouring rows fall in different banks.
// A strip may have any type and alignment.
template <int kRows, int kWidth>
struct alignas(16) FloatTile {
  using Place = WarpPlace<kRows, kWidth>;

  __device__ float4 Four(int row, int column) const {
    return *reinterpret_cast<const float4*>(&elements[row][column]);
  }

  // Copies the strip's rows from `first` on, with zeros for rows and columns that it lacks.
  __device__ void BeginCopy(const Strip& strip, int first) {
#pragma unroll 1
    for (unsigned pack = threadIdx.x; pack < kRows * kWidth / kPack; pack += kTileThreads) {
      const auto row = static_cast<int>(pack / 4 % kRows);
      const auto column = static_cast<int>(pack / 4 / kRows * kQuadColumns + pack % 4 * kPack);
      const Floats values = strip.RowAt(first + row).Load(column);
      auto* to = reinterpret_cast<float4*>(&elements[row][column]);
      to[0] = {values[0], values[1], values[2], values[3]};
      to[1] = {values[4], values[5], values[6], values[7]};
    }
  }

  // Writes a warp's sums to the strip's rows from `first` on.
  template <int kColumns>
  __device__ void Write(Fragment<kColumns>& sums, const Strip& strip, int first, Meter& meter) {
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const Row row = strip.RowAt(first + Place::RowOf(half));
#pragma unroll
      for (int n = 0; n < kColumns; n += kQuadColumns) {
        Floats values;
        HS_FOR_PACK (i) {
          const float(&four)[4] = sums.values[n / 8 + i / 2];
          values[i] = half == 0 ? four[i % 2] : four[2 + i % 2];
        }
        meter.Store(row, Place::FirstColumn() + n + threadIdx.x % 4 * kPack, values);
      }
    }
  }

  float elements[kRows][kWidth + 4];
};

__device__ inline void AddDot(float& sum, const float4& a, const float4& b) {
  sum = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// The dot products of the warp's rows of `own` with every row of `other`.
template <int kRows, int kOthers, int kWidth>
__device__ Fragment<kOthers> Pair(const FloatTile<kRows, kWidth>& own,
                                  const FloatTile<kOthers, kWidth>& other) {
  using Place = WarpPlace<kRows, kWidth>;
  Fragment<kOthers> out;
#pragma unroll 2
  for (int k = 0; k < kWidth; k += 4) {
    const float4 rows[2] = {own.Four(Place::RowOf(0), k), own.Four(Place::RowOf(1), k)};
    out.ForEach(
        [&](int half, int column, float& sum) { AddDot(sum, rows[half], other.Four(column, k)); });
  }
  return out;
}

// sums += weights * (the columns of `other` from `first_column` on), with the weights rounded to
// `dtype` as tensor cores would have them. The four lanes of a row hand their weights round.
template <int kColumns, int kOthers, int kWidth>
__device__ void AddWeighted(Fragment<kColumns>& sums, Fragment<kOthers> weights,
                            const FloatTile<kOthers, kWidth>& other, int first_column,
                            DType dtype) {
  if (dtype != DType::kF32) {
    weights.ForEach(
        [&](int /*half*/, int /*column*/, float& weight) { weight = RoundTo(dtype, weight); });
  }
  const int pack_column = first_column + static_cast<int>(threadIdx.x % 4) * kPack;
#pragma unroll 1
  for (int holder = 0; holder < 4; ++holder) {
    const int lane = static_cast<int>(threadIdx.x % kWarp / 4 * 4) + holder;
#pragma unroll
    for (int held = 0; held < kOthers / 4; ++held) {
      const float(&four)[4] = weights.values[held / 2];
      const float weight[2] = {__shfl_sync(kAllLanes, four[held % 2], lane),
                               __shfl_sync(kAllLanes, four[2 + held % 2], lane)};
      const int row = held / 2 * 8 + 2 * holder + held % 2;
#pragma unroll
      for (int j = 0; j < kColumns / 8; j += 2) {
        const float4 read = other.Four(row, pack_column + j / 4 * kQuadColumns + j % 4 * 2);
        const float terms[4] = {read.x, read.y, read.z, read.w};
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          float& sum = sums.values[j + e / 4][e % 4];
          sum = fmaf(weight[e % 4 / 2], terms[e / 4 * 2 + e % 2], sum);
        }
      }
    }
  }
}

}  // namespace halfstep::cuda
