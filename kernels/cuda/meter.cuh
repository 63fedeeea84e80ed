// Feeds a kernels::TensorMonitor. Its atomics, like the digest's, are on integers.
#pragma once

#include "kernels/cuda/rows.cuh"

namespace halfstep::cuda {

// The larger magnitude. It compares bits, which puts NaN above infinity. `peak` is not negative.
struct Peak {
  __device__ float operator()(float peak, float value) const {
    return __uint_as_float(max(__float_as_uint(peak), __float_as_uint(value) & 0x7fffffffU));
  }
};

// One thread's share of a TensorStats.
class Meter {
 public:
  __device__ explicit Meter(const kernels::TensorMonitor& monitor) : monitor_(monitor) {}

  __device__ void NotePeak(float value) { peak_ = Peak{}(peak_, value); }

  // Of a value that is to be stored as `dtype`.
  __device__ void Note(DType dtype, float value) {
    NotePeak(value);
    if (monitor_.counts) Count(dtype, value);
  }

  // Of values that are bound for this place in a row.
  __device__ void Note(const Row& row, int64_t column, Floats values) {
    if (!monitor_) return;
    if (const int count = row.CountAt(column); count < kPack) {
      HS_FOR_PACK (i) values[i] = i < count ? values[i] : 0;
    }
    HS_FOR_PACK (i) NotePeak(values[i]);
    if (monitor_.counts)
      HS_FOR_PACK (i) Count(row.dtype(), values[i]);
  }

  __device__ void Store(const Row& row, int64_t column, const Floats& values) {
    row.Store(column, values);
    Note(row, column, values);
  }

  // Adds the share to the monitor. Whole warps call it, once.
  __device__ void Publish() const {
    if (!monitor_) return;
    const bool leads = threadIdx.x % kWarp == 0;
    const size_t address = __cvta_generic_to_global(monitor_.stats);
    // Atomics on one address take turns, so a warp first looks whether it has news. It looks in its
    // own multiprocessor's cache, since an old value costs only an atomic that changes nothing.
    uint32_t seen = 0;
    asm volatile("ld.relaxed.cta.global.u32 %0, [%1];" : "=r"(seen) : "l"(address));
    if (__ballot_sync(kAllLanes, __float_as_uint(peak_) > seen) != 0) {
      const uint32_t peak = __float_as_uint(WarpReduce(peak_, Peak{}));
      if (leads) asm volatile("red.global.max.u32 [%0], %1;" ::"l"(address), "r"(peak));
    }
    if (!monitor_.counts) return;
    Add(leads, address + offsetof(kernels::TensorStats, nonzero), nonzero_);
    Add(leads, address + offsetof(kernels::TensorStats, flushed), flushed_);
  }

 private:
  __device__ void Count(DType dtype, float value) {
    nonzero_ += value != 0 ? 1 : 0;
    flushed_ += dtype == DType::kF16 && value != 0 && fabsf(value) <= kLargestFlushed ? 1 : 0;
  }

  __device__ static void Add(bool leads, size_t address, uint32_t count) {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2)
      count += __shfl_xor_sync(kAllLanes, count, distance);
    if (leads && count > 0)
      asm volatile("red.global.add.u64 [%0], %1;" ::"l"(address), "l"(uint64_t{count}));
  }

  const kernels::TensorMonitor& monitor_;
  float peak_ = 0;
  uint32_t nonzero_ = 0;
  uint32_t flushed_ = 0;
};

// As a Meter for a monitor that keeps no counts, in fewer registers.
class PeakMeter {
 public:
  // What lies past the end of a row reads as zeros, so it may be noted too.
  __device__ void Note(const Floats& values) {
    HS_FOR_PACK (i) peak_ = Peak{}(peak_, values[i]);
  }

  // Whole warps call it.
  __device__ void Publish(const kernels::TensorMonitor& monitor) const {
    Meter meter(monitor);
    meter.NotePeak(peak_);
    meter.Publish();
  }

 private:
  float peak_ = 0;
};

}  // namespace halfstep::cuda
