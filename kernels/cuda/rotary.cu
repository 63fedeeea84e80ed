// Rotary positions. A thread takes one pack of a head's pairs, or of what lies past them.

#include "kernels/cuda/meter.cuh"

namespace halfstep::cuda {
namespace {

// Some columns of one head in one row, on whichever side is read and whichever is written.
struct HeadPart {
  __device__ Floats Read(const kernels::Rotary& args, int column) const {
    return Row(args.Source(head, first, count), row).Load(column);
  }

  __device__ void Write(const kernels::Rotary& args, int column, const Floats& values,
                        Meter& meter) const {
    meter.Store(Row(args.Target(head, first, count), row), column, values);
  }

  int64_t row;
  int head;
  int first;
  int count;
};

struct Turning {
  kernels::Rotary args;
  Tensor
      threads;  // Only a shape. It has `span` columns for each head, which are its threads' packs.
  int span;
};

// Left to itself, the compiler would spill to fit in more blocks.
__global__ void __launch_bounds__(kPackThreads, 2) Rotary(const Turning turning) {
  const kernels::Rotary& args = turning.args;
  const int span = turning.span;
  const auto pairs = static_cast<int>(args.pairs());
  Meter meter(args.monitor);
  ForThisThreadsPacks(turning.threads, [&](int64_t row, int64_t place) {
    const int head = static_cast<int>(place) / span;
    const int column = static_cast<int>(place) % span;
    if (column >= pairs) {
      const HeadPart rest{row, head, 2 * pairs, static_cast<int>(args.head_size) - 2 * pairs};
      const int within = column - static_cast<int>(RoundUp(pairs, kPack));
      return rest.Write(args, within, rest.Read(args, within), meter);
    }
    const HeadPart low{row, head, 0, pairs};
    const HeadPart high{row, head, pairs, pairs};
    const int32_t position = As<int32_t>(args.positions.data)[row];
    const Floats cosine = Row(args.angles.Columns({0, pairs}), position).Load(column);
    const Floats sine =
        Row(args.angles.Columns({pairs, args.angles.columns}), position).Load(column);
    Floats x = low.Read(args, column);
    Floats y = high.Read(args, column);
    HS_FOR_PACK (i) {
      const float turn = args.backward ? -sine[i] : sine[i];
      const float turned = x[i] * cosine[i] - y[i] * turn;
      y[i] = y[i] * cosine[i] + x[i] * turn;
      x[i] = turned;
    }
    low.Write(args, column, x, meter);
    high.Write(args, column, y, meter);
  });
  meter.Publish();
}

}  // namespace

void Run(const kernels::Rotary& args, Stream& stream) {
  const int64_t span =
      RoundUp(args.pairs(), kPack) + RoundUp(args.head_size - 2 * args.pairs(), kPack);
  const Tensor threads{.rows = args.packed.rows, .columns = args.heads() * span};
  stream.Launch(&Rotary, GridOfPacks(threads), Turning{args, threads, static_cast<int>(span)});
}

}  // namespace halfstep::cuda
