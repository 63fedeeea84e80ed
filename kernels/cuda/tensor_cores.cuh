// Tiles in shared memory, and their products on tensor cores. For sm_80 and later.
//
// A block has four warps, and each owns 16 rows of every product. The layouts are those of the PTX
// ISA's "Matrix Fragments for mma.m16n8k16 with floating point type".
#pragma once

#include "kernels/cuda/rows.cuh"

namespace halfstep::cuda {

inline constexpr int kTileThreads = 4 * kWarp;
inline constexpr int kWarpRows = 16;
inline constexpr int kBlockRows = 4 * kWarpRows;

// A warp's 16 rows of FP32 sums. A lane has two of the rows, and two of every eight columns.
template <int kColumns>
struct Fragment {
  static __device__ int RowOf(int half) {
    return static_cast<int>(threadIdx.x / kWarp * kWarpRows + threadIdx.x % kWarp / 4) + 8 * half;
  }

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

  // Likewise with body(half, column, value, other's value).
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
  __device__ Strip(const Tensor& tensor, int first_row, int row_count, int first_column)
      : data(As<uint16_t>(tensor.data) + first_row * tensor.stride + first_column),
        stride(tensor.stride),
        rows(row_count) {}

  uint16_t* data;
  int64_t stride;
  int rows;
};

__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for the block's copies, and for all to be done with what the next copies will overwrite.
__device__ inline void AwaitCopies() {
  asm volatile("cp.async.wait_group 0;" ::: "memory");
  __syncthreads();
}

// Rows of kWidth 16-bit elements. They are an odd multiple of 16 bytes apart, so that the eight
// rows of an ldmatrix fall in different banks.
template <DType kType, int kRows, int kWidth>
struct alignas(16) Tile {
  static constexpr int kPacks = kWidth / kPack;

  // The row that a thread copies a pack of. Eight lanes are served together, and where they span
  // two rows, those must be four apart to fall in different banks.
  static __device__ unsigned RowFor(unsigned thread) {
    const unsigned row = thread / kPacks;
    return kPacks == 4 ? (row & ~7U) + row % 8 / 2 + row % 2 * 4 : row;
  }

  __device__ uint32_t Address(unsigned row, unsigned column) const {
    return static_cast<uint32_t>(__cvta_generic_to_shared(&elements[row][column]));
  }

  // Starts to copy the strip's rows from `first` on, with zeros for those that it lacks.
  __device__ void BeginCopy(const Strip& strip, int first) {
#pragma unroll
    for (int pass = 0; pass < kRows * kPacks / kTileThreads; ++pass) {
      const unsigned row = pass * (kTileThreads / kPacks) + RowFor(threadIdx.x);
      const unsigned column = threadIdx.x % kPacks * kPack;
      const bool there = first + static_cast<int>(row) < strip.rows;
      const uint16_t* from = strip.data + (there ? first + row : 0) * strip.stride + column;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(Address(row, column)),
                   "l"(__cvta_generic_to_global(from)), "r"(there ? 16 : 0)
                   : "memory");
    }
  }

  // Writes a warp's sums, times a factor for each row, to the strip. They pass through the warp's
  // own rows of this tile, so that they leave in 16-byte accesses.
  __device__ void Write(const Fragment<kWidth>& sums, const float (&factors)[2], const Strip& strip,
                        int first) {
    __syncwarp();
#pragma unroll
    for (int j = 0; j < kWidth / 8; ++j) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        *reinterpret_cast<uint32_t*>(&elements[sums.RowOf(half)][8 * j + 2 * (threadIdx.x % 4)]) =
            PackPair(kType, sums.values[j][2 * half] * factors[half],
                     sums.values[j][2 * half + 1] * factors[half]);
      }
    }
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < kWarpRows * kPacks / kWarp; ++pass) {
      const int row = static_cast<int>(threadIdx.x / kWarp * kWarpRows + pass * (kWarp / kPacks) +
                                       RowFor(threadIdx.x % kWarp));
      const unsigned column = threadIdx.x % kPacks * kPack;
      if (first + row >= strip.rows) continue;
      *reinterpret_cast<uint4*>(strip.data + (first + row) * strip.stride + column) =
          *reinterpret_cast<const uint4*>(&elements[row][column]);
    }
  }

  uint16_t elements[kRows][kWidth + kPack];
};

// Four 8 by 8 matrices. Lanes 8i to 8i + 7 give the addresses of the rows of the i-th.
template <bool kTransposed>
__device__ uint4 LoadMatrices(uint32_t address) {
  uint4 m;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  }
  return m;
}

#define HS_MMA(type)                                                             \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high))

// c (16 by 8) += a (16 by 16) b (16 by 8)
template <DType kType>
__device__ void MultiplyAdd(float (&c)[4], const uint4& a, uint32_t b_low, uint32_t b_high) {
  if constexpr (kType == DType::kF16) {
    HS_MMA("f16");
  } else {
    HS_MMA("bf16");
  }
}

#undef HS_MMA

// The dot products of the warp's rows of `own` with every row of `other`.
template <DType kType, int kOthers, int kWidth>
__device__ Fragment<kOthers> Pair(const Tile<kType, kBlockRows, kWidth>& own,
                                  const Tile<kType, kOthers, kWidth>& other) {
  const unsigned lane = threadIdx.x % kWarp;
  Fragment<kOthers> out;
#pragma unroll
  for (int k = 0; k < kWidth; k += 16) {
    const uint4 a = LoadMatrices<false>(
        own.Address(threadIdx.x / kWarp * kWarpRows + lane % 16, k + lane / 16 * 8));
#pragma unroll
    for (int n = 0; n < kOthers; n += 16) {
      const uint4 b =
          LoadMatrices<false>(other.Address(n + lane % 8 + lane / 16 * 8, k + lane / 8 % 2 * 8));
      MultiplyAdd<kType>(out.values[n / 8], a, b.x, b.y);
      MultiplyAdd<kType>(out.values[n / 8 + 1], a, b.z, b.w);
    }
  }
  return out;
}

// sums += weights * other. Two neighbouring groups of sums are, once rounded, laid out as a left
// operand, so the weights never leave their registers.
template <DType kType, int kOthers, int kWidth>
__device__ void AddWeighted(Fragment<kWidth>& sums, const Fragment<kOthers>& weights,
                            const Tile<kType, kOthers, kWidth>& other) {
  const unsigned lane = threadIdx.x % kWarp;
#pragma unroll
  for (int k = 0; k < kOthers; k += 16) {
    const float(&left)[4] = weights.values[k / 8];
    const float(&right)[4] = weights.values[k / 8 + 1];
    const uint4 a{PackPair(kType, left[0], left[1]), PackPair(kType, left[2], left[3]),
                  PackPair(kType, right[0], right[1]), PackPair(kType, right[2], right[3])};
#pragma unroll
    for (int n = 0; n < kWidth; n += 16) {
      const uint4 b = LoadMatrices<true>(other.Address(k + lane % 16, n + lane / 16 * 8));
      MultiplyAdd<kType>(sums.values[n / 8], a, b.x, b.y);
      MultiplyAdd<kType>(sums.values[n / 8 + 1], a, b.z, b.w);
    }
  }
}

}  // namespace halfstep::cuda
