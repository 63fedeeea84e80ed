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

  __device__ void AddTo(float2& along, Floats& weight_sum, Floats& bias_sum) const {
    HS_FOR_PACK (i) {
      along.x += unit_gradient[i];
      along.y += unit_gradient[i] * unit[i];
      weight_sum[i] += incoming[i] * unit[i];
      bias_sum[i] += incoming[i];
    }
  }

  Floats unit;
  Floats incoming;
  Floats unit_gradient;
};

// The sum down each column of a block's threads, for its first row. The whole block calls it.
__device__ Floats SumDown(const Floats& mine) {
  __shared__ float all[kPack][kRowThreads];
  __syncthreads();  // The call before may still be reading.
  HS_FOR_PACK (i) all[i][threadIdx.y * blockDim.x + threadIdx.x] = mine[i];
  __syncthreads();
  Floats sum;
  for (unsigned y = 0; threadIdx.y == 0 && y < blockDim.y; ++y) {
    HS_FOR_PACK (i) sum[i] += all[i][y * blockDim.x + threadIdx.x];
  }
  return sum;
}

// Block b takes share b of the rows, and writes their sums to row b of the weight's and the bias's
// gradients. Only a block with one row of threads has later packs.
__global__ void __launch_bounds__(kRowThreads) NormBackward(const kernels::NormBackward args) {
  const int64_t width = args.in.columns;
  const int64_t own_column = int64_t{threadIdx.x} * kPack;
  const Range rows = Share(args.in.rows, gridDim.x, blockIdx.x);
  const Row weight_sums(args.weight_gradient, blockIdx.x);
  const Row bias_sums(args.bias_gradient, blockIdx.x);
  Floats weight_sum;
  Floats bias_sum;
  Meter meter(args.monitor);
  for (int64_t top = rows.begin; top < rows.end; top += blockDim.y) {
    // Threads that have no row left must still meet the others, so they work past a row's end.
    const int64_t row = min(top + threadIdx.y, rows.end - 1);
    const int64_t first = top + threadIdx.y < rows.end ? own_column : width;
    const float2 statistics{As<float>(args.statistics.At(row))[0],
                            As<float>(args.statistics.At(row))[1]};
    const Row addend(args.addend, row);
    const Bits addend_bits = addend.Fetch(first);
    const NormTerms held(args, row, first, statistics);
    float2 along{};
    held.AddTo(along, weight_sum, bias_sum);
    ForLaterPacks(width, [&](int64_t column) {
      Floats weights = row > rows.begin ? weight_sums.Load(column) : Floats{};
      Floats biases = row > rows.begin ? bias_sums.Load(column) : Floats{};
      NormTerms(args, row, column, statistics).AddTo(along, weights, biases);
      weight_sums.Store(column, weights);
      bias_sums.Store(column, biases);
    });
    along = BlockReduce(along, Plus{}, Plus{});
    along = {args.centers ? along.x / static_cast<float>(width) : 0,
             along.y / static_cast<float>(width)};

    const auto finish = [&](int64_t column, const NormTerms& terms, Floats out) {
      HS_FOR_PACK (i)
        out[i] += (terms.unit_gradient[i] - along.x - terms.unit[i] * along.y) * statistics.y;
      meter.Store(Row(args.in_gradient, row), column, out);
    };
    finish(first, held, addend.Decode(addend_bits));
    ForLaterPacks(width, [&](int64_t column) {
      finish(column, NormTerms(args, row, column, statistics), addend.Load(column));
    });
  }
  const int64_t sum_column = threadIdx.y == 0 ? own_column : width;
  weight_sums.Store(sum_column, SumDown(weight_sum));
  bias_sums.Store(sum_column, SumDown(bias_sum));
  meter.Publish();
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
  const unsigned down = std::min(4U, kRowThreads / across);
  const int64_t blocks = std::min(kMaxRowsInOneSum, CeilDiv(args.in.rows, kRowsPerBlock));
  const Tensor partial = ScratchRows(stream, 2 * blocks, args.in.columns);
  kernels::NormBackward first = args;
  first.weight_gradient = partial.Rows({0, blocks});
  first.bias_gradient = partial.Rows({blocks, 2 * blocks});
  stream.Launch(&NormBackward, {static_cast<unsigned>(blocks), {across, down}}, first);
  if (args.weight_gradient)
    LaunchSum({first.weight_gradient, args.weight_gradient, args.accumulate}, stream);
  if (args.bias_gradient)
    LaunchSum({first.bias_gradient, args.bias_gradient, args.accumulate}, stream);
}

}  // namespace halfstep::cuda
