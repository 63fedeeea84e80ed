// Layer normalisation, and the column sums that it shares with biases.
//
// A row of threads takes one row at a time, and a thread the same packs of every row. Its first
// pack stays in registers, so a row of up to 4,096 elements is read once.

#include "kernels/cuda/meter.cuh"

namespace halfstep::cuda {
namespace {

constexpr int kRowThreads = 512;
// A block of ColumnSum is this many packs across, and this many rows down.
constexpr int64_t kSumPacks = 8;
constexpr int64_t kSumRows = 32;
constexpr int64_t kMaxRowsInOneSum = 1024;

// Block (x, y) writes the sum of share y of the rows to row y of `out`.
__global__ void __launch_bounds__(kSumPacks* kSumRows) SumColumns(const kernels::ColumnSum args) {
  constexpr int kColumns = kSumPacks * kPack;
  constexpr int kInFlight = 4;
  __shared__ float sums[kSumRows][kColumns + 1];
  const int64_t first_column = int64_t{blockIdx.x} * kColumns;
  const int64_t column = first_column + int64_t{threadIdx.x} * kPack;
  const Range rows = Share(args.in.rows, gridDim.y, blockIdx.y);
  Floats sum;
  for (int64_t row = rows.begin + threadIdx.y; row < rows.end; row += kInFlight * kSumRows) {
    Bits bits[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (row + j * kSumRows < rows.end) bits[j] = Row(args.in, row + j * kSumRows).Fetch(column);
    }
#pragma unroll
    for (const Bits& pack : bits) {
      const Floats values = Row(args.in, 0).Decode(pack);
      HS_FOR_PACK (i) sum[i] += values[i];
    }
  }
  HS_FOR_PACK (i) sums[threadIdx.y][threadIdx.x * kPack + i] = sum[i];
  __syncthreads();
  const unsigned mine = threadIdx.y * kSumPacks + threadIdx.x;
  if (mine >= kColumns || first_column + mine >= args.in.columns) return;
  float total = 0;
  for (const auto& row : sums) total += row[mine];
  float* out = As<float>(args.out.At(blockIdx.y, first_column + mine));
  *out = args.accumulate ? *out + total : total;
}

void LaunchSum(const kernels::ColumnSum& args, Stream& stream) {
  const dim3 blocks(static_cast<unsigned>(CeilDiv(args.in.columns, kSumPacks * kPack)),
                    static_cast<unsigned>(args.out.rows));
  stream.Launch(&SumColumns, {blocks, {kSumPacks, kSumRows}}, args);
}

Tensor ScratchRows(Stream& stream, int64_t rows, int64_t columns) {
  const int64_t stride = RoundUp(columns, kPack);
  return {reinterpret_cast<std::byte*>(stream.Scratch(rows * stride)), DType::kF32, rows, columns,
          stride};
}

// Calls body(column) for the packs that this thread has beyond its first.
template <typename Body>
__device__ void ForLaterPacks(int64_t columns, Body body) {
#pragma unroll 1
  for (int64_t column = int64_t{blockDim.x + threadIdx.x} * kPack; column < columns;
       column += int64_t{blockDim.x} * kPack)
    body(column);
}

__global__ void __launch_bounds__(kRowThreads) Norm(const kernels::Norm args) {
  const int64_t width = args.in.columns;
  const int64_t first = int64_t{threadIdx.x} * kPack;
  const Row in(args.in, blockIdx.x);
  const Floats held = in.Load(first);
  const auto for_each_pack = [&](auto body) {
    body(first, held);
    ForLaterPacks(width, [&](int64_t column) { body(column, in.Load(column)); });
  };

  float sum = 0;
  for_each_pack([&](int64_t /*column*/, const Floats& x) {
    HS_FOR_PACK (i) sum += x[i];
  });
  const float mean =
      args.centers ? BlockReduce({sum, 0}, Plus{}, Plus{}).x / static_cast<float>(width) : 0;
  float squares = 0;
  for_each_pack([&](int64_t column, const Floats& x) {
    HS_FOR_PACK (i) squares += column + i < width ? (x[i] - mean) * (x[i] - mean) : 0;
  });
  const float inverse = rsqrtf(
      BlockReduce({squares, 0}, Plus{}, Plus{}).x / static_cast<float>(width) + args.epsilon);

  for_each_pack([&](int64_t column, const Floats& x) {
    const Floats weight = Row(args.weight, 0).Load(column);
    Floats out = Row(args.bias, 0).Load(column);
    HS_FOR_PACK (i) out[i] += (x[i] - mean) * inverse * weight[i];
    Row(args.out, blockIdx.x).Store(column, out);
  });
  if (threadIdx.x < 2)
    As<float>(args.statistics.At(blockIdx.x))[threadIdx.x] = threadIdx.x == 0 ? mean : inverse;
}

// One pack of one row, in the backward pass.
struct NormTerms {
  __device__ NormTerms(const kernels::NormBackward& args, int64_t row, int64_t column,
                       float2 statistics) {
    const Row in(args.in, row);
    const Row out_gradient(args.out_gradient, row);
    const Bits in_bits = in.Fetch(column);
    const Bits incoming_bits = out_gradient.Fetch(column);
    unit_gradient = Row(args.weight, 0).Load(column);
    unit = in.Decode(in_bits);
    incoming = out_gradient.Decode(incoming_bits);
    HS_FOR_PACK (i) {
      unit[i] = (unit[i] - statistics.x) * statistics.y;
      unit_gradient[i] *= incoming[i];
    }
  }

  __device__ void AddTo(float2& along) const {
    HS_FOR_PACK (i) {
      along.x += unit_gradient[i];
      along.y += unit_gradient[i] * unit[i];
    }
  }

  __device__ Floats WeightTerm() const {
    Floats term;
    HS_FOR_PACK (i) term[i] = incoming[i] * unit[i];
    return term;
  }

  Floats unit;
  Floats incoming;
  Floats unit_gradient;
};

// One of the backward pass's sums over rows, for the block's row of `partial`. A thread sums its
// first pack in shared memory: in registers, the three sums would let only one block fit a
// multiprocessor. Later packs are summed in `partial` itself.
class RunningSum {
 public:
  static constexpr int kCount = 3;
  static constexpr size_t kBytesPerThread = sizeof(float) * kCount * kPack;

  __device__ RunningSum(const Tensor& partial, int index) : partial_(partial), index_(index) {
    Half(0, threadIdx.y) = Half(1, threadIdx.y) = {};
  }

  __device__ void AddFirst(const Floats& x) const {
    if (!partial_) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float4& sum = Half(half, threadIdx.y);
      const float4 old = sum;
      const float* term = x.values + (half == 0 ? 0 : 4);
      sum = {old.x + term[0], old.y + term[1], old.z + term[2], old.w + term[3]};
    }
  }

  __device__ void AddLater(int64_t column, Floats x, bool is_first_row) const {
    const Row sums(partial_, blockIdx.x);
    const Floats old = is_first_row ? Floats{} : sums.Load(column);
    HS_FOR_PACK (i) x[i] += old[i];
    sums.Store(column, x);
  }

  // Adds up the rows of threads. For the first of those rows, after a barrier.
  __device__ void Finish() const {
    Floats sum;
#pragma unroll 1
    for (unsigned y = 0; y < blockDim.y; ++y) {
      const float4 low = Half(0, y);
      const float4 high = Half(1, y);
      const Floats term{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
      HS_FOR_PACK (i) sum[i] += term[i];
    }
    Row(partial_, blockIdx.x).Store(int64_t{threadIdx.x} * kPack, sum);
  }

 private:
  __device__ float4& Half(int half, unsigned y) const {
    extern __shared__ float4 running_sums[];
    return running_sums[((2 * index_ + half) * blockDim.y + y) * blockDim.x + threadIdx.x];
  }

  const Tensor& partial_;
  const int index_;
};

// Block b takes share b of the rows, and writes their sums to row b of the three tensors of sums.
// Only with kWide do threads have later packs, and then a block has one row of threads.
template <bool kWide>
__global__ void __launch_bounds__(kRowThreads, kWide ? 1 : 2)
    NormBackward(const __grid_constant__ kernels::NormBackward args) {
  const auto width = static_cast<int>(args.in.columns);
  const Range share = Share(args.in.rows, gridDim.x, blockIdx.x);
  const auto end = static_cast<int>(share.end);
  const RunningSum weight_sum(args.weight_gradient, 0);
  const RunningSum bias_sum(args.bias_gradient, 1);
  const RunningSum addend_sum(args.addend_sums, 2);
  Meter meter(args.monitor);
  PeakMeter incoming_meter;
#pragma unroll 1
  for (auto top = static_cast<int>(share.begin); top < end; top += static_cast<int>(blockDim.y)) {
    // Threads that have no row left must still meet the others, so they work past a row's end.
    const int own_row = top + static_cast<int>(threadIdx.y);
    const int row = min(own_row, end - 1);
    const int first = own_row < end ? static_cast<int>(threadIdx.x) * kPack : width;
    const float2 statistics{As<float>(args.statistics.At(row))[0],
                            As<float>(args.statistics.At(row))[1]};
    const Bits addend_bits = Row(args.addend, row).Fetch(first);
    const NormTerms held(args, row, first, statistics);
    float2 along{};
    held.AddTo(along);
    incoming_meter.Note(held.incoming);
    weight_sum.AddFirst(held.WeightTerm());
    bias_sum.AddFirst(held.incoming);
    const Floats addend = Row(args.addend, row).Decode(addend_bits);
    addend_sum.AddFirst(addend);
    if constexpr (kWide) {
      ForLaterPacks(width, [&](int64_t column) {
        const NormTerms terms(args, row, column, statistics);
        terms.AddTo(along);
        incoming_meter.Note(terms.incoming);
        weight_sum.AddLater(column, terms.WeightTerm(), row == share.begin);
        bias_sum.AddLater(column, terms.incoming, row == share.begin);
      });
    }
    along = BlockReduce(along, Plus{}, Plus{});
    along = {args.centers ? along.x / static_cast<float>(width) : 0,
             along.y / static_cast<float>(width)};

    const auto finish = [&](int64_t column, const NormTerms& terms, Floats out) {
      HS_FOR_PACK (i)
        out[i] += (terms.unit_gradient[i] - along.x - terms.unit[i] * along.y) * statistics.y;
      meter.Store(Row(args.in_gradient, row), column, out);
    };
    finish(first, held, addend);
    if constexpr (kWide) {
      ForLaterPacks(width, [&](int64_t column) {
        const Floats later = Row(args.addend, row).Load(column);
        addend_sum.AddLater(column, later, row == share.begin);
        finish(column, NormTerms(args, row, column, statistics), later);
      });
    }
  }
  meter.Publish();
  incoming_meter.Publish(args.incoming_monitor);
  __syncthreads();
  if (threadIdx.y > 0) return;
  weight_sum.Finish();
  bias_sum.Finish();
  addend_sum.Finish();
}

}  // namespace

// In one level or two, by the shape alone.
void Run(const kernels::ColumnSum& args, Stream& stream) {
  constexpr int64_t kRowsPerBlock = 256;
  if (args.in.rows <= 2 * kRowsPerBlock) return LaunchSum(args, stream);
  const Tensor partial = ScratchRows(
      stream, std::min(kMaxRowsInOneSum, CeilDiv(args.in.rows, kRowsPerBlock)), args.in.columns);
  LaunchSum({.in = args.in, .out = partial}, stream);
  LaunchSum({.in = partial, .out = args.out, .accumulate = args.accumulate}, stream);
}

void Run(const kernels::Norm& args, Stream& stream) {
  stream.Launch(&Norm,
                {static_cast<unsigned>(args.in.rows), ThreadsForRow(args.in.columns, kRowThreads)},
                args);
}

void Run(const kernels::NormBackward& args, Stream& stream) {
  // With fewer rows the partial sums would be much of the traffic. Several rows of threads share
  // them, so that there are still enough threads to fill a large card.
  constexpr int64_t kRowsPerBlock = 32;
  const unsigned across = ThreadsForRow(args.in.columns, kRowThreads);
  const unsigned down = std::min(8U, kRowThreads / across);
  const int64_t blocks = std::min(kMaxRowsInOneSum, CeilDiv(args.in.rows, kRowsPerBlock));
  const Tensor partial = ScratchRows(stream, RunningSum::kCount * blocks, args.in.columns);
  const auto partial_for = [&](const Tensor& sums, int index) {
    return sums ? partial.Rows({index * blocks, (index + 1) * blocks}) : Tensor{};
  };
  kernels::NormBackward first = args;
  first.weight_gradient = partial_for(args.weight_gradient, 0);
  first.bias_gradient = partial_for(args.bias_gradient, 1);
  first.addend_sums = partial_for(args.addend_sums, 2);
  stream.Launch(
      args.in.columns > int64_t{kRowThreads} * kPack ? &NormBackward<true> : &NormBackward<false>,
      {static_cast<unsigned>(blocks), {across, down}, RunningSum::kBytesPerThread * across * down},
      first);
  if (args.weight_gradient)
    LaunchSum({first.weight_gradient, args.weight_gradient, args.accumulate}, stream);
  if (args.bias_gradient)
    LaunchSum({first.bias_gradient, args.bias_gradient, args.accumulate}, stream);
  if (args.addend_sums)
    LaunchSum({first.addend_sums, args.addend_sums, args.accumulate_addend_sums}, stream);
}

}  // namespace halfstep::cuda
