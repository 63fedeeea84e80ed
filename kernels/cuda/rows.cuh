// Rows of any float type, eight elements at a time, and sums over a block's threads.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "kernels/cuda/entry_points.h"

namespace halfstep::cuda {

// Turing (sm_75) has no asynchronous copies, no BF16, an mma of half the depth, and room for only
// 1,024 threads on a multiprocessor.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
inline constexpr bool kCompilesForTuring = true;
#else
inline constexpr bool kCompilesForTuring = false;
#endif

inline constexpr int kPack = 8;  // Elements: 16 bytes of a 16-bit type.
inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;
inline constexpr int64_t kMaxBlocksInY = 65535;

#define HS_FOR_PACK(i) _Pragma("unroll") for (int i = 0; i < kPack; ++i)

struct Floats {
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
  float values[kPack] = {};
};

// A pack as it is in memory. A 16-bit type fills the first four words.
struct Bits {
  uint32_t words[kPack] = {};
};

template <typename T>
__device__ T* As(std::byte* data) {
  return reinterpret_cast<T*>(data);
}

// Two values of a 16-bit type, in one word.
__device__ inline uint32_t PackPair(DType dtype, float low, float high) {
  if (dtype == DType::kF16) {
    const __half2_raw pair = __floats2half2_rn(low, high);
    return pair.x | uint32_t{pair.y} << 16;
  }
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return pair.x | uint32_t{pair.y} << 16;
}

// The low half of a word.
__device__ inline float Unpack(DType dtype, uint32_t word) {
  return dtype == DType::kF16 ? __half2float(__ushort_as_half(static_cast<uint16_t>(word)))
                              : __uint_as_float(word << 16);
}

__device__ inline float RoundTo(DType dtype, float value) {
  return dtype == DType::kF32 ? value : Unpack(dtype, PackPair(dtype, value, 0));
}

// The type is a run-time value, as on the CPU: a whole grid branches one way on it. A pack is moved
// in 16-byte accesses unless the row is misaligned or ends within it. What lies past the end, or in
// a tensor that is left out, reads as zeros.
class Row {
 public:
  __device__ Row(const Tensor& tensor, int64_t row)
      : data_(tensor.At(row)), size_(tensor ? tensor.columns : 0), dtype_(tensor.dtype) {}

  __device__ DType dtype() const { return dtype_; }
  // How much of the pack at `column` lies within the row.
  __device__ int CountAt(int64_t column) const {
    return column < size_ ? static_cast<int>(min(size_ - column, int64_t{kPack})) : 0;
  }

  // Fetch several packs before decoding one, and their loads are in flight together.
  __device__ Bits Fetch(int64_t column) const {
    Bits bits;
    if (IsWhole(column)) {
      const uint4* from = As<uint4>(Address(column));
      const uint4 first = from[0];
      const uint4 second = dtype_ == DType::kF32 ? from[1] : uint4{};
      bits = {{first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w}};
    } else if (const int count = CountAt(column); dtype_ == DType::kF32) {
      HS_FOR_PACK (i)
        if (i < count) bits.words[i] = As<uint32_t>(Address(column))[i];
    } else {
      HS_FOR_PACK (i)
        if (i < count)
          bits.words[i / 2] |= uint32_t{As<uint16_t>(Address(column))[i]} << (i % 2 * 16);
    }
    return bits;
  }

  __device__ Floats Decode(const Bits& bits) const {
    Floats floats;
    if (dtype_ == DType::kF32) {
      HS_FOR_PACK (i) floats[i] = __uint_as_float(bits.words[i]);
    } else if (dtype_ == DType::kF16) {
      HS_FOR_PACK (i) floats[i] = Unpack(DType::kF16, bits.words[i / 2] >> (i % 2 * 16));
    } else {
      HS_FOR_PACK (i) floats[i] = Unpack(DType::kBF16, bits.words[i / 2] >> (i % 2 * 16));
    }
    return floats;
  }

  __device__ Floats Load(int64_t column) const { return Decode(Fetch(column)); }

  __device__ void Store(int64_t column, const Floats& floats) const {
    const Bits bits = Encode(floats);
    const uint32_t* words = bits.words;
    if (IsWhole(column)) {
      uint4* to = As<uint4>(Address(column));
      to[0] = {words[0], words[1], words[2], words[3]};
      if (dtype_ == DType::kF32) to[1] = {words[4], words[5], words[6], words[7]};
    } else if (const int count = CountAt(column); dtype_ == DType::kF32) {
      HS_FOR_PACK (i)
        if (i < count) As<uint32_t>(Address(column))[i] = words[i];
    } else {
      HS_FOR_PACK (i)
        if (i < count)
          As<uint16_t>(Address(column))[i] = static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16));
    }
  }

  __device__ float Get(int64_t column) const {
    return dtype_ == DType::kF32 ? *As<float>(Address(column))
                                 : Unpack(dtype_, *As<uint16_t>(Address(column)));
  }

  __device__ void Set(int64_t column, float value) const {
    if (dtype_ == DType::kF32) {
      *As<float>(Address(column)) = value;
    } else {
      *As<uint16_t>(Address(column)) = static_cast<uint16_t>(PackPair(dtype_, value, 0));
    }
  }

 private:
  __device__ std::byte* Address(int64_t column) const {
    return data_ + column * (dtype_ == DType::kF32 ? 4 : 2);
  }
  __device__ bool IsWhole(int64_t column) const {
    return column + kPack <= size_ && reinterpret_cast<uintptr_t>(data_) % 16 == 0;
  }

  __device__ Bits Encode(const Floats& floats) const {
    Bits bits;
    if (dtype_ == DType::kF32) {
      HS_FOR_PACK (i) bits.words[i] = __float_as_uint(floats[i]);
    } else if (dtype_ == DType::kF16) {
      HS_FOR_PACK (i)
        if (i % 2 == 0) bits.words[i / 2] = PackPair(DType::kF16, floats[i], floats[i + 1]);
    } else {
      HS_FOR_PACK (i)
        if (i % 2 == 0) bits.words[i / 2] = PackPair(DType::kBF16, floats[i], floats[i + 1]);
    }
    return bits;
  }

  std::byte* data_;
  int64_t size_;
  DType dtype_;
};

// Its gain, or 0, for one element of the row that has this key.
__device__ inline float DropoutFactor(const kernels::Dropout& dropout, float gain, uint64_t row_key,
                                      int64_t column) {
  return ColumnBits(row_key, static_cast<uint32_t>(column)) >= dropout.threshold() ? gain : 0;
}

__device__ inline uint64_t DropoutKey(const kernels::Dropout& dropout, int64_t row,
                                      int64_t head = 0) {
  return dropout.active() ? dropout.RowKey(As<uint64_t>(dropout.token_keys.data)[row], head) : 0;
}

struct Plus {
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Over each group of `kWidth` lanes. Every lane gets the result, with the same bits.
template <int kWidth = kWarp, typename Combine>
__device__ float WarpReduce(float value, Combine combine) {
#pragma unroll
  for (int distance = kWidth / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Reduces `value` over each row of a block's threads, which is whole warps, for two values at once.
// The whole block calls it. Both ways of combining must leave a value as it is when the other is
// `neutral`.
template <typename CombineX, typename CombineY>
__device__ float2 BlockReduce(float2 value, CombineX combine_x, CombineY combine_y,
                              float2 neutral = {}) {
  __shared__ float2 by_warp[kWarp];
  const unsigned warps = blockDim.x / kWarp;
  const unsigned first_warp = threadIdx.y * warps;
  const unsigned lane = threadIdx.x % kWarp;
  value = {WarpReduce(value.x, combine_x), WarpReduce(value.y, combine_y)};
  __syncthreads();  // The call before may still be reading.
  if (lane == 0) by_warp[first_warp + threadIdx.x / kWarp] = value;
  __syncthreads();
  value = lane < warps ? by_warp[first_warp + lane] : neutral;
  return {WarpReduce(value.x, combine_x), WarpReduce(value.y, combine_y)};
}

// Whole warps, enough to give each pack of a row a thread, up to `most`.
inline unsigned ThreadsForRow(int64_t columns, int64_t most) {
  return static_cast<unsigned>(std::min(most, RoundUp(CeilDiv(columns, kPack), kWarp)));
}

// For kernels in which a thread takes one pack. They call ForThisThreadsPacks.
inline constexpr int kPackThreads = 256;

inline Stream::Grid GridOfPacks(const Tensor& tensor) {
  const unsigned across =
      ThreadsForRow(tensor.columns, tensor.rows == 1 ? kPackThreads : kPackThreads / 2);
  const unsigned down = kPackThreads / across;
  return {.blocks = {static_cast<unsigned>(CeilDiv(tensor.rows, down)),
                     static_cast<unsigned>(std::min(
                         kMaxBlocksInY, CeilDiv(tensor.columns, int64_t{across} * kPack)))},
          .threads = {across, down}};
}

template <typename Body>
__device__ void ForThisThreadsPacks(const Tensor& tensor, Body body) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row >= tensor.rows) return;
#pragma unroll 1
  for (int64_t column = (int64_t{blockIdx.y} * blockDim.x + threadIdx.x) * kPack;
       column < tensor.columns; column += int64_t{gridDim.y} * blockDim.x * kPack) {
    body(row, column);
  }
}

}  // namespace halfstep::cuda
