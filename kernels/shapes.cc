#include "kernels/shapes.h"

#include "common/status.h"

namespace halfstep::kernels {
namespace {

bool HasShape(const Tensor& tensor, int64_t rows, int64_t columns) {
  return tensor && rows > 0 && columns > 0 && tensor.rows == rows && tensor.columns == columns &&
         tensor.stride >= columns;
}

bool Floats(const Tensor& tensor, int64_t rows, int64_t columns) {
  return HasShape(tensor, rows, columns) && IsFloat(tensor.dtype);
}

bool Floats(const Tensor& tensor) { return Floats(tensor, tensor.rows, tensor.columns); }

bool Is(const Tensor& tensor, DType dtype, int64_t rows, int64_t columns) {
  return HasShape(tensor, rows, columns) && tensor.dtype == dtype;
}

bool ShapedAs(const Tensor& tensor, const Tensor& other) {
  return Floats(tensor, other.rows, other.columns);
}

bool AbsentOrShapedAs(const Tensor& tensor, const Tensor& other) {
  return !tensor || ShapedAs(tensor, other);
}

bool Matches(const Tensor& tensor, const Tensor& other) {
  return Is(tensor, other.dtype, other.rows, other.columns);
}

void CheckDropout(const Dropout& dropout, int64_t rows) {
  HS_CHECK(dropout.probability >= 0 && dropout.probability < 1);
  HS_CHECK(!dropout.active() || Is(dropout.token_keys, DType::kI64, 1, rows));
}

void CheckChunks(const Tensor& chunks, const Tensor& gradient) {
  HS_CHECK(Is(chunks, DType::kI64, chunks.rows, kChunkColumns) && chunks.dense());
  HS_CHECK(Floats(gradient, 1, gradient.columns));
}

}  // namespace

void CheckShapes(const Measure& args) { HS_CHECK(Floats(args.in) && args.monitor); }

void CheckShapes(const Matmul& args) {
  const int64_t m = args.out.rows;
  const int64_t n = args.out.columns;
  const int64_t k = args.transpose_a ? args.a.rows : args.a.columns;
  HS_CHECK(args.transpose_a ? Floats(args.a, k, m) : Floats(args.a, m, k));
  HS_CHECK(args.transpose_b ? Floats(args.b, n, k) : Floats(args.b, k, n));
  HS_CHECK(args.a.dtype == args.b.dtype && Floats(args.out));
  HS_CHECK(args.out.dtype == args.a.dtype || args.out.dtype == DType::kF32);
  HS_CHECK(!args.bias || Is(args.bias, args.out.dtype, 1, n));
  HS_CHECK(!args.addend || Matches(args.addend, args.out));
}

void CheckShapes(const ColumnSum& args) {
  HS_CHECK(Floats(args.in) && Is(args.out, DType::kF32, 1, args.in.columns));
}

void CheckShapes(const Gather& args) {
  HS_CHECK(Floats(args.table) && Floats(args.out, args.out.rows, args.table.columns));
  HS_CHECK(Is(args.indices, DType::kI32, 1, args.out.rows));
  HS_CHECK(AbsentOrShapedAs(args.addend, args.out));
}

void CheckShapes(const ScatterAdd& args) {
  HS_CHECK(Floats(args.in) && Is(args.table, DType::kF32, args.table.rows, args.in.columns));
  HS_CHECK(Is(args.indices, DType::kI32, 1, args.in.rows));
}

void CheckShapes(const Norm& args) {
  HS_CHECK(Floats(args.in) && ShapedAs(args.out, args.in));
  HS_CHECK(Floats(args.weight, 1, args.in.columns) && AbsentOrShapedAs(args.bias, args.weight));
  HS_CHECK(Is(args.statistics, DType::kF32, args.in.rows, 2));
}

void CheckShapes(const NormBackward& args) {
  HS_CHECK(Floats(args.in) && Floats(args.weight, 1, args.in.columns));
  HS_CHECK(Is(args.statistics, DType::kF32, args.in.rows, 2));
  HS_CHECK(ShapedAs(args.out_gradient, args.in) && ShapedAs(args.in_gradient, args.in));
  HS_CHECK(AbsentOrShapedAs(args.addend, args.in));
  for (const Tensor& sums : {args.weight_gradient, args.bias_gradient, args.addend_sums})
    HS_CHECK(!sums || Is(sums, DType::kF32, 1, args.in.columns));
  HS_CHECK((args.addend || !args.addend_sums) && !args.incoming_monitor.counts);
}

void CheckShapes(const Activation& args) {
  HS_CHECK(Floats(args.in) && ShapedAs(args.out, args.in) &&
           AbsentOrShapedAs(args.factor, args.in));
}

void CheckShapes(const ActivationBackward& args) {
  HS_CHECK(Floats(args.in) && AbsentOrShapedAs(args.addend, args.in));
  HS_CHECK(ShapedAs(args.out_gradient, args.in) && ShapedAs(args.in_gradient, args.in));
  HS_CHECK(!args.factor ||
           (ShapedAs(args.factor, args.in) && ShapedAs(args.factor_gradient, args.in)));
  HS_CHECK(!args.partial_sums ||
           Is(args.partial_sums, DType::kF32,
              CeilDiv(args.in.rows, ActivationBackward::kRowsPerSum), args.in.columns));
  HS_CHECK(!args.incoming_monitor.counts && !(args.factor && args.partial_sums));
}

void CheckShapes(const Rotary& args) {
  HS_CHECK(args.head_size > 0 && args.stride >= args.head_size);
  HS_CHECK(Floats(args.spread, args.packed.rows, args.heads() * args.head_size));
  HS_CHECK(Floats(args.packed) &&
           args.packed.columns >= (args.heads() - 1) * args.stride + args.head_size);
  HS_CHECK(2 * args.pairs() <= args.head_size);
  HS_CHECK(!args.angles || (Is(args.angles, DType::kF32, args.angles.rows, 2 * args.pairs()) &&
                            Is(args.positions, DType::kI32, 1, args.packed.rows)));
}

void CheckShapes(const DropoutAdd& args) {
  HS_CHECK(Floats(args.in) && ShapedAs(args.out, args.in));
  HS_CHECK(AbsentOrShapedAs(args.addend, args.in));
  CheckDropout(args.dropout, args.in.rows);
}

void CheckShapes(const Attention& args) {
  HS_CHECK(Floats(args.query) && args.heads > 0 && args.query.columns % args.heads == 0);
  HS_CHECK(args.scale > 0);
  HS_CHECK(Is(args.key, args.query.dtype, args.key.rows, args.key.columns));
  HS_CHECK(args.key.columns % args.head_size() == 0 && args.query.columns % args.key.columns == 0);
  HS_CHECK(Matches(args.value, args.key) && Matches(args.out, args.query));
  HS_CHECK(Is(args.log_sum_exp, DType::kF32, args.query.rows, args.heads));
  for (const Sequences& sequences : {args.query_sequences, args.key_sequences}) {
    HS_CHECK(Is(sequences.offsets, DType::kI32, 1, args.query_sequences.count() + 1));
    HS_CHECK(sequences.count() > 0 && sequences.longest > 0);
  }
  CheckDropout(args.dropout, args.query.rows);
}

void CheckShapes(const AttentionBackward& args) {
  CheckShapes(args.forward);
  HS_CHECK(Matches(args.out_gradient, args.forward.out) && !args.incoming_monitor.counts);
  HS_CHECK(Matches(args.query_gradient, args.forward.query));
  HS_CHECK(Matches(args.key_gradient, args.forward.key));
  HS_CHECK(Matches(args.value_gradient, args.forward.value));
}

void CheckShapes(const CrossEntropy& args) {
  HS_CHECK(Floats(args.logits) && AbsentOrShapedAs(args.gradient, args.logits));
  HS_CHECK(Is(args.targets, DType::kI32, 1, args.logits.rows));
  HS_CHECK(Is(args.results, DType::kF32, args.logits.rows, 2));
  HS_CHECK(args.smoothing >= 0 && args.smoothing < 1);
}

void CheckShapes(const Axpby& args) {
  HS_CHECK(Floats(args.x) && AbsentOrShapedAs(args.y, args.x) && ShapedAs(args.out, args.x));
}

void CheckShapes(const FixedPointAdd& args) {
  HS_CHECK(Is(args.x, DType::kF32, 1, args.x.columns) &&
           Is(args.sums, DType::kI64, 1, args.x.columns));
  HS_CHECK(args.limit / kFixedPointUnit < 0x1p63F && !args.monitor.counts);
}

void CheckShapes(const FixedPointRead& args) {
  HS_CHECK(Is(args.out, DType::kF32, 1, args.out.columns) &&
           Is(args.sums, DType::kI64, 1, args.out.columns));
}

void CheckShapes(const Digest& args) {
  HS_CHECK(Is(args.words, DType::kI64, 1, args.words.columns) && Is(args.sum, DType::kI64, 1, 1));
}

void CheckShapes(const GradientStatistics& args) {
  CheckChunks(args.chunks, args.gradient);
  HS_CHECK(Is(args.out, DType::kF32, args.chunks.rows, 2));
}

void CheckShapes(const OptimizerUpdate& args) {
  CheckChunks(args.chunks, args.gradient);
  HS_CHECK(args.step >= 1 && Matches(args.master, args.gradient));
  HS_CHECK(args.master.dtype != DType::kBF16 && AbsentOrShapedAs(args.weights, args.gradient));
  HS_CHECK(Is(args.peaks, DType::kF32, args.chunks.rows, 1));
  HS_CHECK(!args.checksums || Is(args.checksums, DType::kI64, 1, 2));
  const auto is_moment = [&](const Tensor& moment) {
    return Is(moment, DType::kF32, 1, args.gradient.columns);
  };
  if (args.rule == UpdateRule::kSgd) {
    HS_CHECK(!args.second_moment && (!args.first_moment || is_moment(args.first_moment)));
  } else {
    HS_CHECK(is_moment(args.first_moment) && is_moment(args.second_moment));
  }
}

}  // namespace halfstep::kernels
