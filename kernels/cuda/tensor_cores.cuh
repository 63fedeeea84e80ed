// Tiles of FP16 or BF16 in shared memory, and their products on tensor cores.
#pragma once

#include "kernels/cuda/fragment.cuh"

namespace halfstep::cuda {

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 bytes to shared memory, or to write zeros there if `from` is not `present`.
__device__ inline void BeginPackCopy(const std::byte* from, bool present, void* to) {
  if constexpr (kCompilesForTuring) {
    *static_cast<uint4*>(to) = present ? *reinterpret_cast<const uint4*>(from) : uint4{};
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(present ? 16 : 0)
                 : "memory");
  }
}

// Rows of kWidth 16-bit elements. They are an odd multiple of 16 bytes apart, so that the eight
// rows of an ldmatrix fall in different banks. A strip's rows must be whole, aligned packs.
template <DType kType, int kRows, int kWidth>
struct alignas(16) HalfTile {
  using Place = WarpPlace<kRows, kWidth>;

  // Calls body(row, column) for this thread's share of the packs of kHeight by kBreadth elements.
  // Eight lanes are served together. Where they span two rows, those are four apart, which puts
  // them in different banks.
  template <int kHeight, int kBreadth, int kThreads, typename Body>
  static __device__ void ForEachPack(Body body) {
    constexpr int kAcross = kBreadth % (8 * kPack) == 0 ? 8 : 4;
    constexpr int kDown = kThreads / kAcross;
    static_assert(kHeight % kDown == 0 && kBreadth % (kAcross * kPack) == 0);
    const unsigned line = threadIdx.x % kThreads / kAcross;
    const unsigned row = kAcross == 4 ? (line & ~7U) + line % 8 / 2 + line % 2 * 4 : line;
#pragma unroll
    for (int top = 0; top < kHeight; top += kDown) {
#pragma unroll
      for (int left = 0; left < kBreadth; left += kAcross * kPack)
        body(top + static_cast<int>(row), left + static_cast<int>(threadIdx.x % kAcross) * kPack);
    }
  }

  __device__ uint32_t Address(unsigned row, unsigned column) const {
    return SharedAddress(&elements[row][column]);
  }

  // Starts to copy the strip's rows from `first` on, with zeros for rows and columns that it lacks.
  __device__ void BeginCopy(const Strip& strip, int first) {
    ForEachPack<kRows, kWidth, kTileThreads>([&](int row, int column) {
      const bool present = strip.Has(first + row, column);
      BeginPackCopy(present ? strip.At(first + row, column) : strip.data, present,
                    &elements[row][column]);
    });
  }

  // Writes a warp's sums to the strip's rows from `first` on. They pass through the warp's own part
  // of this tile, so that they leave in 16-byte accesses.
  template <int kColumns>
  __device__ void Write(Fragment<kColumns>& sums, const Strip& strip, int first, Meter& meter) {
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      const int pack_column = Place::FirstColumn() + 8 * j;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float low = sums.values[j][2 * half];
        const float high = sums.values[j][2 * half + 1];
        *reinterpret_cast<uint32_t*>(
            &elements[Place::RowOf(half)][pack_column + threadIdx.x % 4 * 2]) =
            PackPair(kType, low, high);
        if (!strip.Has(first + Place::RowOf(half), pack_column)) continue;
        meter.Note(kType, low);
        meter.Note(kType, high);
      }
    }
    __syncwarp();
    ForEachPack<kWarpRows, kColumns, kWarp>([&](int row, int column) {
      row += Place::FirstRow();
      column += Place::FirstColumn();
      if (!strip.Has(first + row, column)) return;
      *As<uint4>(strip.At(first + row, column)) =
          *reinterpret_cast<const uint4*>(&elements[row][column]);
    });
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

// c (16 by 8) += a (16 by 8) b (8 by 8), in FP16.
__device__ inline void MultiplyAddShallow(float (&c)[4], uint32_t a_top, uint32_t a_bottom,
                                          uint32_t b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a_top), "r"(a_bottom), "r"(b));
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
  if constexpr (kType == DType::kBF16) {
    HS_MMA("bf16");
  } else if constexpr (kCompilesForTuring) {
    MultiplyAddShallow(c, a.x, a.y, b_low);
    MultiplyAddShallow(c, a.z, a.w, b_high);
  } else {
    HS_MMA("f16");
  }
}

#undef HS_MMA

// The dot products of the warp's rows of `own` with every row of `other`.
template <DType kType, int kRows, int kOthers, int kWidth>
__device__ Fragment<kOthers> Pair(const HalfTile<kType, kRows, kWidth>& own,
                                  const HalfTile<kType, kOthers, kWidth>& other) {
  const unsigned lane = threadIdx.x % kWarp;
  Fragment<kOthers> out;
#pragma unroll
  for (int k = 0; k < kWidth; k += 16) {
    const uint4 a = LoadMatrices<false>(
        own.Address(WarpPlace<kRows, kWidth>::FirstRow() + lane % 16, k + lane / 16 * 8));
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

// sums += weights * (the columns of `other` from `first_column` on). Two neighbouring groups of
// weights are, once rounded, laid out as a left operand, so they never leave their registers.
template <DType kType, int kColumns, int kOthers, int kWidth>
__device__ void AddWeighted(Fragment<kColumns>& sums, const Fragment<kOthers>& weights,
                            const HalfTile<kType, kOthers, kWidth>& other, int first_column,
                            DType /*dtype*/) {
  const unsigned lane = threadIdx.x % kWarp;
#pragma unroll
  for (int k = 0; k < kOthers; k += 16) {
    const float(&left)[4] = weights.values[k / 8];
    const float(&right)[4] = weights.values[k / 8 + 1];
    const uint4 a{PackPair(kType, left[0], left[1]), PackPair(kType, left[2], left[3]),
                  PackPair(kType, right[0], right[1]), PackPair(kType, right[2], right[3])};
#pragma unroll
    for (int n = 0; n < kColumns; n += 16) {
      const uint4 b =
          LoadMatrices<true>(other.Address(k + lane % 16, first_column + n + lane / 16 * 8));
      MultiplyAdd<kType>(sums.values[n / 8], a, b.x, b.y);
      MultiplyAdd<kType>(sums.values[n / 8 + 1], a, b.z, b.w);
    }
  }
}

}  // namespace halfstep::cuda
