#include "worker/engine/autograd/ops.h"

#include <algorithm>
#include <optional>

namespace halfstep::ops {
namespace {

Tensor ValueOf(const Variable* variable) {
  return variable == nullptr ? Tensor{} : Tensor(variable->value);
}

std::optional<Slot> SlotOf(const Variable* variable) {
  return variable == nullptr ? std::nullopt : std::optional(variable->slot);
}

bool IsTrained(const Parameter* parameter) { return parameter != nullptr && !parameter->frozen; }
bool IsTrained(const Tape& tape, const Variable* variable) {
  return variable != nullptr && tape.Wants(variable->slot);
}
bool IsTrained(const Affine& affine) { return IsTrained(affine.weight) || IsTrained(affine.bias); }

int64_t OutputsOf(const Affine& affine) {
  return affine.layout == WeightLayout::kInputMajor ? affine.weight->columns()
                                                    : affine.weight->rows();
}

// The weight, or its gradient, with as many of its padding rows as `y` has columns for.
Tensor Fitted(const Affine& affine, const Tensor& matrix, const Tensor& y) {
  return affine.layout == WeightLayout::kOutputMajor ? matrix.Rows({0, y.columns}) : matrix;
}

void AffineForward(Device& device, const Affine& affine, const Tensor& x, const Tensor& bias,
                   const Tensor& addend, const Tensor& y) {
  device.Run(kernels::Matmul{.a = x,
                             .b = Fitted(affine, affine.weight->weights, y),
                             .transpose_b = affine.layout == WeightLayout::kOutputMajor,
                             .bias = bias,
                             .addend = addend,
                             .out = y});
}

// The bias of a product with FP32 logits, which some recipes keep only in a narrower type. Columns
// past its end get the zeros that follow it.
Array BiasOfLogits(Tape& tape, const Affine& affine, int64_t columns) {
  if (affine.bias == nullptr) return {};
  const Tensor& narrow = affine.bias->weights;
  Array wide = tape.device().Allocate(DType::kF32, 1, columns);
  tape.device().Run(
      kernels::Axpby{.x = Tensor::Dense(narrow.data, narrow.dtype, 1, columns), .out = wide});
  return wide;
}

// A parameter's gradient, or some of its columns, for a kernel that sums only into FP32. A narrower
// one is summed apart and then added, which rounds it once.
class WideGradient {
 public:
  WideGradient(Tape& tape, const Tensor& gradient, bool written)
      : tape_(tape), gradient_(gradient), written_(written) {
    if (gradient && gradient.dtype != DType::kF32)
      wide_ = tape.device().Allocate(DType::kF32, gradient.rows, gradient.columns);
  }
  // `out` is empty for a parameter that is frozen or null.
  WideGradient(Tape& tape, Parameter* parameter)
      : WideGradient(tape, IsTrained(parameter) ? parameter->gradient : Tensor{},
                     IsTrained(parameter) && parameter->BeginGradientWrite()) {}
  WideGradient(const WideGradient&) = delete;
  WideGradient& operator=(const WideGradient&) = delete;

  ~WideGradient() {
    if (!wide_) return;
    tape_.device().Run(
        kernels::Axpby{.x = wide_,
                       .y = written_ ? gradient_ : Tensor{},
                       .out = gradient_,
                       .monitor = tape_.monitors().OnWeightGradient(gradient_.dtype)});
  }

  const Tensor& out() const { return wide_ ? wide_ : gradient_; }
  // Whether `out` holds a sum to add to.
  bool accumulate() const { return written_ && !wide_; }

 private:
  Tape& tape_;
  const Tensor gradient_;
  const bool written_;
  Array wide_;
};

// Writes dx = dy W^T + addend if that is given, and the trained parameters' gradients.
void AffineBackward(Tape& tape, const Affine& affine, const Tensor& x, const Tensor& dy,
                    const Tape::GradientWrite& dx, Range rows) {
  Device& device = tape.device();
  const bool input_major = affine.layout == WeightLayout::kInputMajor;
  Parameter& weight = *affine.weight;
  if (IsTrained(affine.bias)) {
    const WideGradient bias(tape, affine.bias);
    device.Run(kernels::ColumnSum{.in = dy.Columns({0, OutputsOf(affine)}),
                                  .out = bias.out(),
                                  .accumulate = bias.accumulate()});
  }
  if (IsTrained(&weight)) {
    const Tensor gradient = Fitted(affine, weight.gradient, dy);
    device.Run(kernels::Matmul{.a = input_major ? x : dy,
                               .b = input_major ? dy : x,
                               .transpose_a = true,
                               .addend = weight.BeginGradientWrite() ? gradient : Tensor{},
                               .out = gradient,
                               .monitor = tape.monitors().OnWeightGradient(gradient.dtype)});
  }
  if (!dx.out) return;
  device.Run(kernels::Matmul{.a = dy,
                             .b = Fitted(affine, weight.weights, dy),
                             .transpose_b = input_major,
                             .addend = dx.addend.Rows(rows),
                             .out = dx.out.Rows(rows),
                             .monitor = dx.monitor});
}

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

// The gradient of `slot`, in the type that matrix products read.
Array ForProducts(Tape& tape, Slot slot, const Array& gradient) {
  const DType dtype = tape.recipe().activations;
  if (gradient.dtype == dtype) return gradient;
  Array cast = tape.NewArray(dtype, gradient.rows, gradient.columns);
  tape.device().Run(kernels::Axpby{
      .x = gradient, .out = cast, .monitor = tape.monitors().OnGradient(slot, dtype)});
  return cast;
}

DType TypeOfSum(const Variable& x, const Variable* residual) {
  return (residual == nullptr ? x : *residual).value.dtype;
}

Tape::GradientWrite WriteIfWanted(Tape& tape, Slot slot) {
  return tape.Wants(slot) ? tape.WriteGradient(slot) : Tape::GradientWrite{};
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

Variable Linear(Tape& tape, const Variable& x, const Affine& affine, const Variable* residual) {
  const bool differentiates = IsTrained(affine) || tape.Wants(x.slot);
  Variable y = tape.NewVariable(affine.name, TypeOfSum(x, residual), x.value.rows,
                                OutputsOf(affine), differentiates || IsTrained(tape, residual));
  AffineForward(tape.device(), affine, x.value,
                affine.bias == nullptr ? Tensor{} : affine.bias->In(y.value.dtype),
                ValueOf(residual), y.value);
  // Only the weight's gradient reads the input.
  Variable kept{IsTrained(affine.weight) ? x.value : Array{}, x.slot};
  tape.Record(y, [&tape, x = std::move(kept), y = y.slot, affine, differentiates,
                  residual = SlotOf(residual)](const Array& dy) {
    if (residual) tape.AddGradient(*residual, dy);
    if (!differentiates) return;
    AffineBackward(tape, affine, x.value, ForProducts(tape, y, dy), WriteIfWanted(tape, x.slot),
                   {0, dy.rows});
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
  tape.Record(y, [&tape, x, normalizer, statistics](const Array& dy) {
    const WideGradient weights(tape, normalizer.weight);
    const WideGradient biases(tape, normalizer.bias);
    const auto [addend, dx, monitor] = tape.WriteGradient(x.slot);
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
                              .monitor = monitor});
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
  tape.Record(
      y, [&tape, x, function, factor = factor == nullptr ? Variable{} : *factor](const Array& dy) {
        const auto [addend, dx, monitor] = tape.WriteGradient(x.slot);
        kernels::ActivationBackward args{.function = function,
                                         .in = x.value,
                                         .factor = factor.value,
                                         .out_gradient = dy,
                                         .addend = addend,
                                         .in_gradient = dx,
                                         .monitor = monitor};
        if (!factor.value) return tape.device().Run(args);
        const Array of_factor = tape.NewArray(factor.value.dtype, dy.rows, dy.columns);
        args.factor_gradient = of_factor;
        if (tape.Wants(factor.slot))
          args.factor_monitor = tape.monitors().OnGradient(factor.slot, of_factor.dtype);
        tape.device().Run(args);
        tape.AddGradient(factor.slot, of_factor);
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

Array Logits(Tape& tape, const Variable& x, const Affine& affine) {
  Array logits = tape.NewArray(DType::kF32, x.value.rows, OutputsOf(affine));
  AffineForward(tape.device(), affine, x.value, BiasOfLogits(tape, affine, logits.columns), {},
                logits);
  return logits;
}

Array LinearCrossEntropy(Tape& tape, const Variable& x, const Affine& affine, const Tensor& targets,
                         float loss_weight, float smoothing) {
  Device& device = tape.device();
  const int64_t rows = x.value.rows;
  const int64_t classes = OutputsOf(affine);
  // The padding's logits are zeros, and nothing scores them.
  const int64_t columns =
      affine.layout == WeightLayout::kOutputMajor ? affine.weight->padded_rows() : classes;
  const int64_t chunks =
      CeilDiv(rows, std::max<int64_t>(1, device.traits().appetite.logits_at_once / classes));
  const Variable buffer =
      tape.NewVariable(affine.name, DType::kF32, CeilDiv(rows, chunks), columns, /*trained=*/true);
  const Array gradients = !tape.training() || x.value.dtype == DType::kF32
                              ? buffer.value
                              : tape.NewArray(x.value.dtype, buffer.value.rows, columns);
  const Array bias = BiasOfLogits(tape, affine, columns);
  Array results = device.Allocate(DType::kF32, rows, 2);
  const Tape::GradientWrite dx = WriteIfWanted(tape, x.slot);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const Range part = Share(rows, chunks, chunk);
    const Tensor logits = buffer.value.Rows({0, part.size()});
    const Tensor dy = gradients.Rows({0, part.size()});
    AffineForward(device, affine, x.value.Rows(part), bias, {}, logits);
    const Tensor scored = logits.Columns({0, classes});
    tape.Measure(buffer.slot, scored);
    device.Run(
        kernels::CrossEntropy{.logits = scored,
                              .targets = targets.Columns(part),
                              .results = results.Rows(part),
                              .gradient = tape.training() ? dy.Columns({0, classes}) : Tensor{},
                              .gradient_scale = loss_weight,
                              .monitor = tape.monitors().OnGradient(buffer.slot, dy.dtype),
                              .smoothing = smoothing});
    if (!tape.training()) continue;
    // The padding's zeros serve as its own gradient.
    if (dy.data != logits.data && columns > classes)
      device.Run(kernels::Axpby{.x = logits.Columns({classes, columns}),
                                .out = dy.Columns({classes, columns})});
    AffineBackward(tape, affine, x.value.Rows(part), dy, dx, part);
  }
  return results;
}

}  // namespace halfstep::ops
