#include "worker/engine/autograd/ops.h"

#include <algorithm>

#include "worker/engine/autograd/op_support.h"

namespace halfstep::ops {
namespace {

void EmbedBackward(Tape& tape, Parameter& table, int64_t first_row, const Tensor& indices,
                   const Tensor& dy) {
  // A whole FP32 copy of a narrow table's gradient would undo much of what it saves.
  const int64_t width = table.gradient.dtype == DType::kF32
                            ? dy.columns
                            : RoundUp(CeilDiv(int64_t{1} << 20, table.rows()), 64);
  const bool written = table.BeginGradientWrite();
  for (int64_t first = 0; first < dy.columns; first += width) {
    const Range columns{first, std::min(dy.columns, first + width)};
    const WideGradient sums(tape, table.gradient.Columns(columns), written);
    if (!tape.device().status().ok()) return;
    if (!sums.accumulate()) tape.device().Zero(sums.out());
    tape.device().Run(kernels::ScatterAdd{.in = dy.Columns(columns),
                                          .indices = indices,
                                          .table = sums.out().Rows({first_row, table.rows()})});
  }
}

// Views [rows, heads * head_dim] arrays as matrices that have one head in each row. Dense arrays
// make one such part. Arrays with padding after each row make one part for each head.
struct HeadParts {
  int64_t head_dim;
  int64_t count;
  int64_t rows;  // In each part.

  HeadParts(const Tensor& x, int64_t size)
      : head_dim(size),
        count(x.stride == x.columns ? 1 : x.columns / size),
        rows(x.elements() / size / count) {}

  Tensor Of(const Tensor& array, int64_t part) const {
    if (!array) return {};
    if (count > 1) return array.Columns({part * head_dim, (part + 1) * head_dim});
    if (array.columns == head_dim) return array;
    HS_CHECK(array.dense());
    return Tensor::Dense(array.data, array.dtype, rows, head_dim);
  }
  Range RowsOf(int64_t part) const { return {part * rows, (part + 1) * rows}; }
};

}  // namespace

Variable Embed(Tape& tape, std::string_view name, Parameter& table, const Tensor& indices,
               const Variable* addend, int64_t first_row) {
  Variable y = tape.NewVariable(name, tape.recipe().stream, indices.columns, table.columns(),
                                IsTrained(&table) || IsTrained(tape, addend));
  tape.device().Run(
      kernels::Gather{.table = table.In(y.value.dtype).Rows({first_row, table.rows()}),
                      .indices = indices,
                      .addend = ValueOf(addend),
                      .out = y.value});
  tape.Record(y, [&tape, &table, first_row, indices, addend = SlotOf(addend)](const Array& dy) {
    if (IsTrained(&table)) EmbedBackward(tape, table, first_row, indices, dy);
    if (addend) tape.AddGradient(*addend, dy);
  });
  return y;
}

Variable Pick(Tape& tape, std::string_view name, const Variable& x, const Tensor& rows) {
  if (!rows) return x;
  Variable y =
      tape.NewVariable(name, x.value.dtype, rows.columns, x.value.columns, tape.Wants(x.slot));
  tape.device().Run(kernels::Gather{.table = x.value, .indices = rows, .out = y.value});
  tape.Record(y, [&tape, x = x.slot, rows](const Array& dy) {
    const auto [addend, dx, monitor] = tape.WriteGradient(x);
    const Array spread = tape.NewArray(DType::kF32, dx.rows, dx.columns);
    tape.device().Zero(Tensor::Dense(spread.data, spread.dtype, spread.rows, spread.stride));
    tape.device().Run(kernels::ScatterAdd{.in = dy, .indices = rows, .table = spread});
    tape.device().Run(kernels::Axpby{.x = spread, .y = addend, .out = dx, .monitor = monitor});
  });
  return y;
}

Variable Convert(Tape& tape, std::string_view name, const Variable& x, DType dtype, float factor) {
  if (dtype == x.value.dtype && factor == 1) return x;
  Variable y = tape.NewVariable(name, dtype, x.value.rows, x.value.columns, tape.Wants(x.slot));
  tape.device().Run(kernels::Axpby{.alpha = factor, .x = x.value, .out = y.value});
  tape.Record(y, [&tape, x = x.slot, factor](const Array& dy) {
    const auto [addend, dx, monitor] = tape.WriteGradient(x);
    tape.device().Run(
        kernels::Axpby{.alpha = factor, .x = dy, .y = addend, .out = dx, .monitor = monitor});
  });
  return y;
}

Variable Normalize(Tape& tape, const Variable& x, const Normalizer& normalizer, DType dtype) {
  const auto& [name, weight, bias, epsilon] = normalizer;
  Variable y = tape.NewVariable(name, dtype, x.value.rows, x.value.columns,
                                tape.Wants(x.slot) || IsTrained(weight) || IsTrained(bias));
  const Array statistics = tape.device().Allocate(DType::kF32, x.value.rows, 2);
  tape.device().Run(
      kernels::Norm{.in = x.value,
                    .weight = weight->In(tape.recipe().stream),
                    .bias = bias == nullptr ? Tensor{} : bias->In(tape.recipe().stream),
                    .epsilon = epsilon,
                    .centers = bias != nullptr,
                    .out = y.value,
                    .statistics = statistics});
  tape.OfferToMonitor(y.slot);
  tape.Record(y, [&tape, x, y = y.slot, normalizer, statistics](const Array& dy) {
    const WideGradient weights(tape, normalizer.weight);
    const WideGradient biases(tape, normalizer.bias);
    const auto [addend, dx, monitor] = tape.WriteGradient(x.slot);
    const kernels::ColumnSum sum = tape.TakeSumOf(addend);
    tape.device().Run(
        kernels::NormBackward{.in = x.value,
                              .weight = normalizer.weight->In(tape.recipe().stream),
                              .centers = normalizer.bias != nullptr,
                              .statistics = statistics,
                              .out_gradient = dy,
                              .addend = addend,
                              .in_gradient = dx,
                              .weight_gradient = weights.out(),
                              .bias_gradient = biases.out(),
                              .accumulate = weights.accumulate() || biases.accumulate(),
                              .monitor = monitor,
                              .incoming_monitor = tape.TakeMonitor(y),
                              .addend_sums = sum.out,
                              .accumulate_addend_sums = sum.accumulate});
  });
  return y;
}

Variable NormalizeHeads(Tape& tape, const Variable& x, const Normalizer& normalizer) {
  Parameter* weight = normalizer.weight;
  const HeadParts parts(x.value, weight->elements());
  Variable y = tape.NewVariable(normalizer.name, x.value.dtype, x.value.rows, x.value.columns,
                                tape.Wants(x.slot) || IsTrained(weight));
  const Array statistics = tape.device().Allocate(DType::kF32, parts.count * parts.rows, 2);
  for (int64_t part = 0; part < parts.count; ++part) {
    tape.device().Run(kernels::Norm{.in = parts.Of(x.value, part),
                                    .weight = weight->In(tape.recipe().stream),
                                    .epsilon = normalizer.epsilon,
                                    .centers = false,
                                    .out = parts.Of(y.value, part),
                                    .statistics = statistics.Rows(parts.RowsOf(part))});
  }
  tape.Record(y, [&tape, x, weight, parts, statistics](const Array& dy) {
    const WideGradient sums(tape, weight);
    const auto [addend, dx, monitor] = tape.WriteGradient(x.slot);
    for (int64_t part = 0; part < parts.count; ++part) {
      tape.device().Run(kernels::NormBackward{.in = parts.Of(x.value, part),
                                              .weight = weight->In(tape.recipe().stream),
                                              .centers = false,
                                              .statistics = statistics.Rows(parts.RowsOf(part)),
                                              .out_gradient = parts.Of(dy, part),
                                              .addend = parts.Of(addend, part),
                                              .in_gradient = parts.Of(dx, part),
                                              .weight_gradient = sums.out(),
                                              .accumulate = sums.accumulate() || part > 0,
                                              .monitor = monitor});
    }
  });
  return y;
}

Variable Activate(Tape& tape, std::string_view name, const Variable& x,
                  kernels::Nonlinearity function, const Variable* factor) {
  Variable y = tape.NewVariable(name, x.value.dtype, x.value.rows, x.value.columns,
                                tape.Wants(x.slot) || IsTrained(tape, factor));
  tape.device().Run(kernels::Activation{
      .function = function, .in = x.value, .factor = ValueOf(factor), .out = y.value});
  tape.OfferToMonitor(y.slot);
  tape.Record(y, [&tape, x, y = y.slot, function,
                  factor = factor == nullptr ? Variable{} : *factor](const Array& dy) {
    const auto [addend, dx, monitor] = tape.WriteGradient(x.slot);
    kernels::ActivationBackward args{.function = function,
                                     .in = x.value,
                                     .factor = factor.value,
                                     .out_gradient = dy,
                                     .addend = addend,
                                     .in_gradient = dx,
                                     .monitor = monitor,
                                     .incoming_monitor = tape.TakeMonitor(y)};
    if (!factor.value) {
      args.partial_sums =
          tape.WritePartialSums(x.slot, CeilDiv(dy.rows, kernels::ActivationBackward::kRowsPerSum));
      return tape.device().Run(args);
    }
    const Array of_factor = tape.NewArray(factor.value.dtype, dy.rows, dy.columns);
    args.factor_gradient = of_factor;
    if (tape.Wants(factor.slot))
      args.factor_monitor = tape.monitors().OnGradient(factor.slot, of_factor.dtype);
    tape.device().Run(args);
    tape.AddGradient(factor.slot, of_factor);
  });
  return y;
}

Variable ActivateHalves(Tape& tape, std::string_view name, const Variable& x,
                        kernels::Nonlinearity function) {
  const Range factor = Share(x.value.columns, 2, 0);
  const Range gate = Share(x.value.columns, 2, 1);
  Variable y = tape.NewVariable(name, x.value.dtype, x.value.rows, gate.size(), tape.Wants(x.slot));
  tape.device().Run(
      kernels::Activation{function, x.value.Columns(gate), x.value.Columns(factor), y.value});
  tape.OfferToMonitor(y.slot);
  tape.Record(y, [&tape, x, y = y.slot, function, factor, gate](const Array& dy) {
    const auto [addend, dx, monitor] = tape.WriteGradient(x.slot);
    HS_CHECK(!addend);
    tape.device().Run(kernels::ActivationBackward{.function = function,
                                                  .in = x.value.Columns(gate),
                                                  .factor = x.value.Columns(factor),
                                                  .out_gradient = dy,
                                                  .in_gradient = dx.Columns(gate),
                                                  .monitor = monitor,
                                                  .factor_gradient = dx.Columns(factor),
                                                  .factor_monitor = monitor,
                                                  .incoming_monitor = tape.TakeMonitor(y)});
  });
  return y;
}

Variable DropoutAdd(Tape& tape, std::string_view name, const Variable& x,
                    const kernels::Dropout& dropout, const Variable* residual) {
  Variable y = tape.NewVariable(name, TypeOfSum(x, residual), x.value.rows, x.value.columns,
                                tape.Wants(x.slot) || IsTrained(tape, residual));
  tape.device().Run(kernels::DropoutAdd{
      .in = x.value, .dropout = dropout, .addend = ValueOf(residual), .out = y.value});
  tape.Record(y, [&tape, x = x.slot, dropout, residual = SlotOf(residual)](const Array& dy) {
    if (residual) tape.AddGradient(*residual, dy);
    const auto [addend, dx, monitor] = tape.WriteGradient(x);
    tape.device().Run(kernels::DropoutAdd{
        .in = dy, .dropout = dropout, .addend = addend, .out = dx, .monitor = monitor});
  });
  return y;
}

}  // namespace halfstep::ops
