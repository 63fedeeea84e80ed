// Kernels in which each element stands alone.

#include <array>
#include <numbers>

#include "kernels/cuda/meter.cuh"

namespace halfstep::cuda {
namespace {

using kernels::Nonlinearity;

// The value in x and the slope in y. The compiler drops what the caller does not use.
template <Nonlinearity kFunction>
__device__ float2 Evaluate(float x) {
  constexpr float kRootTwo = std::numbers::sqrt2_v<float>;
  constexpr float kOverRootPi = std::numbers::inv_sqrtpi_v<float>;
  if constexpr (kFunction == Nonlinearity::kRelu) {
    return x <= 0 ? float2{0, 0} : float2{x, 1};
  } else if constexpr (kFunction == Nonlinearity::kGeluErf) {
    const float gate = 0.5F + 0.5F * erff(x * (1 / kRootTwo));
    return {x * gate, gate + x * __expf(-0.5F * x * x) * (kOverRootPi / kRootTwo)};
  } else {
    // Both are x sigmoid(linear x + cubic x^3), since (1 + tanh u) / 2 is sigmoid(2u).
    constexpr bool kGelu = kFunction == Nonlinearity::kGeluTanh;
    constexpr float kLinear = kGelu ? 2 * kRootTwo * kOverRootPi : 1;
    constexpr float kCubic = kGelu ? kLinear * 0.044715F : 0;
    const float gate = __fdividef(1, 1 + __expf(-x * (kLinear + kCubic * x * x)));
    return {x * gate, gate + x * gate * (1 - gate) * (kLinear + 3 * kCubic * x * x)};
  }
}

template <Nonlinearity kFunction>
__global__ void __launch_bounds__(kPackThreads) Activate(const kernels::Activation args) {
  ForThisThreadsPacks(args.in, [&](int64_t row, int64_t column) {
    Floats x = Row(args.in, row).Load(column);
    HS_FOR_PACK (i) x[i] = Evaluate<kFunction>(x[i]).x;
    if (args.factor) {
      const Floats factor = Row(args.factor, row).Load(column);
      HS_FOR_PACK (i) x[i] *= factor[i];
    }
    Row(args.out, row).Store(column, x);
  });
}

constexpr int kWarpsDown = kPackThreads / kWarp;

// A block of the backward pass is one warp across, and covers the rows of one partial sum. A gated
// activation has no such sums, and no registers for a loop.
constexpr unsigned RowsPerBlock(bool gated) {
  return gated ? kWarpsDown : kernels::ActivationBackward::kRowsPerSum;
}

// Writes the sum of `mine` down each column of the block's threads. The whole block calls it.
__device__ void StoreSumDown(const Floats& mine, const Row& out, int64_t column) {
  __shared__ float all[kWarpsDown][kPack][kWarp];
  HS_FOR_PACK (i) all[threadIdx.y][i][threadIdx.x] = mine[i];
  __syncthreads();
  if (threadIdx.y > 0) return;
  Floats sum;
#pragma unroll 1
  for (const auto& warp : all) {
    HS_FOR_PACK (i) sum[i] += warp[i][threadIdx.x];
  }
  out.Store(column, sum);
}

template <Nonlinearity kFunction, bool kGated>
__global__ void __launch_bounds__(kPackThreads,
                                  kGated || kFunction == Nonlinearity::kGeluErf ? 3 : 4)
    ActivateBackward(const __grid_constant__ kernels::ActivationBackward args) {
  Meter meter(args.monitor);
  Meter factor_meter(args.factor_monitor);
  PeakMeter incoming_meter;
  Floats total;
  const unsigned column = (blockIdx.y * kWarp + threadIdx.x) * kPack;
#pragma unroll 1
  for (unsigned down = 0; down < RowsPerBlock(kGated); down += kWarpsDown) {
    const unsigned row = blockIdx.x * RowsPerBlock(kGated) + down + threadIdx.y;
    if (row >= args.in.rows) break;
    const Row in(args.in, row);
    const Bits in_bits = in.Fetch(column);
    Floats incoming = Row(args.out_gradient, row).Load(column);
    const Floats x = in.Decode(in_bits);
    incoming_meter.Note(incoming);
    if constexpr (kGated) {
      const Floats factor = Row(args.factor, row).Load(column);
      Floats of_factor;
      HS_FOR_PACK (i) {
        of_factor[i] = incoming[i] * Evaluate<kFunction>(x[i]).x;
        incoming[i] *= factor[i];
      }
      factor_meter.Store(Row(args.factor_gradient, row), column, of_factor);
    }
    Floats sum = args.addend ? Row(args.addend, row).Load(column) : Floats{};
    HS_FOR_PACK (i) sum[i] += incoming[i] * Evaluate<kFunction>(x[i]).y;
    meter.Store(Row(args.in_gradient, row), column, sum);
    if (!kGated && args.partial_sums)
      HS_FOR_PACK (i) total[i] += RoundTo(args.in_gradient.dtype, sum[i]);
  }
  meter.Publish();
  if constexpr (kGated) factor_meter.Publish();
  incoming_meter.Publish(args.incoming_monitor);
  if (!kGated && args.partial_sums) StoreSumDown(total, Row(args.partial_sums, blockIdx.x), column);
}

struct ActivationKernels {
  void (*forward)(kernels::Activation);
  void (*backward)(kernels::ActivationBackward);
  void (*gated_backward)(kernels::ActivationBackward);
};

template <Nonlinearity kFunction>
ActivationKernels KernelsOf() {
  return {&Activate<kFunction>, &ActivateBackward<kFunction, false>,
          &ActivateBackward<kFunction, true>};
}

ActivationKernels KernelsOf(Nonlinearity function) {
  const std::array all = {KernelsOf<Nonlinearity::kGeluTanh>(), KernelsOf<Nonlinearity::kGeluErf>(),
                          KernelsOf<Nonlinearity::kRelu>(), KernelsOf<Nonlinearity::kSilu>()};
  return all[static_cast<int>(function)];
}

__global__ void __launch_bounds__(kPackThreads) DropoutAdd(const kernels::DropoutAdd args) {
  Meter meter(args.monitor);
  ForThisThreadsPacks(args.in, [&](int64_t row, int64_t column) {
    const Row in(args.in, row);
    const Bits in_bits = in.Fetch(column);
    const uint64_t key = DropoutKey(args.dropout, row);
    Floats sum = Row(args.addend, row).Load(column);
    const Floats x = in.Decode(in_bits);
    const float gain = args.dropout.gain();
    HS_FOR_PACK (i) sum[i] += x[i] * DropoutFactor(args.dropout, gain, key, column + i);
    meter.Store(Row(args.out, row), column, sum);
  });
  meter.Publish();
}

__global__ void __launch_bounds__(kPackThreads) Axpby(const kernels::Axpby args) {
  Meter meter(args.monitor);
  ForThisThreadsPacks(args.x, [&](int64_t row, int64_t column) {
    const Row y_row(args.y, row);
    const Bits y_bits = y_row.Fetch(column);
    Floats x = Row(args.x, row).Load(column);
    const Floats y = y_row.Decode(y_bits);
    HS_FOR_PACK (i) x[i] = args.y ? args.alpha * x[i] + args.beta * y[i] : args.alpha * x[i];
    meter.Store(Row(args.out, row), column, x);
  });
  meter.Publish();
}

__global__ void __launch_bounds__(kPackThreads) Measure(const kernels::Measure args) {
  Meter meter(args.monitor);
  ForThisThreadsPacks(args.in, [&](int64_t row, int64_t column) {
    const Row in(args.in, row);
    meter.Note(in, column, in.Load(column));
  });
  meter.Publish();
}

}  // namespace

void Run(const kernels::Measure& args, Stream& stream) {
  stream.Launch(&Measure, GridOfPacks(args.in), args);
}
void Run(const kernels::Activation& args, Stream& stream) {
  stream.Launch(KernelsOf(args.function).forward, GridOfPacks(args.in), args);
}
void Run(const kernels::ActivationBackward& args, Stream& stream) {
  const dim3 blocks(
      static_cast<unsigned>(CeilDiv(args.in.rows, RowsPerBlock(static_cast<bool>(args.factor)))),
      static_cast<unsigned>(CeilDiv(args.in.columns, int64_t{kWarp} * kPack)));
  const ActivationKernels all = KernelsOf(args.function);
  stream.Launch(args.factor ? all.gated_backward : all.backward, {blocks, {kWarp, kWarpsDown}},
                args);
}
void Run(const kernels::DropoutAdd& args, Stream& stream) {
  stream.Launch(&DropoutAdd, GridOfPacks(args.in), args);
}
void Run(const kernels::Axpby& args, Stream& stream) {
  stream.Launch(&Axpby, GridOfPacks(args.x), args);
}

}  // namespace halfstep::cuda
