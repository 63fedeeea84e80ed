// The ops that are matrix products.

#include <algorithm>

#include "worker/engine/autograd/op_support.h"
#include "worker/engine/autograd/ops.h"
#include "worker/engine/autograd/packed_weights.h"

namespace halfstep::ops {
namespace {

// Runs `product`, whose `b` is `weight`, or a stack that has it.
void MultiplyBy(Device& device, const Parameter& weight, kernels::Matmul product) {
  if (weight.packed != nullptr)
    product.packed_b = weight.packed->Find(product.b, product.transpose_b);
  device.Run(product);
}

bool HasTrained(const Affine& affine) { return IsTrained(affine.weight) || IsTrained(affine.bias); }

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
  MultiplyBy(device, *affine.weight,
             {.a = x,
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

// Sums `rows` into the gradient of the bias, if that is trained.
void BiasBackward(Tape& tape, const Affine& affine, const Tensor& rows) {
  if (!IsTrained(affine.bias)) return;
  const WideGradient bias(tape, affine.bias);
  tape.device().Run(kernels::ColumnSum{.in = rows.Columns({0, OutputsOf(affine)}),
                                       .out = bias.out(),
                                       .accumulate = bias.accumulate()});
}

// Writes dx = dy W^T + addend if that is given, and the weight's gradient if it is trained.
void WeightBackward(Tape& tape, const Affine& affine, const Tensor& x, const Tensor& dy,
                    const Tape::GradientWrite& dx, Range rows) {
  Device& device = tape.device();
  const bool input_major = affine.layout == WeightLayout::kInputMajor;
  Parameter& weight = *affine.weight;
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
  MultiplyBy(device, weight,
             {.a = dy,
              .b = Fitted(affine, weight.weights, dy),
              .transpose_b = input_major,
              .addend = dx.addend.Rows(rows),
              .out = dx.out.Rows(rows),
              .monitor = dx.monitor});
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

Tape::GradientWrite WriteIfWanted(Tape& tape, Slot slot) {
  return tape.Wants(slot) ? tape.WriteGradientByProduct(slot) : Tape::GradientWrite{};
}

// Returns one view of that `part` of all the `weights`, which lie end to end with the last first.
Tensor Stack(const Device& device, const StackedWeights& weights, Tensor Parameter::* part) {
  Tensor stack = weights[0]->*part;
  for (const Parameter* weight : std::span(weights).subspan(1)) {
    if (weight == nullptr) break;
    const Tensor& next = weight->*part;
    HS_CHECK(next.At(next.rows) == stack.data || !device.status().ok());
    stack = Tensor::Dense(next.data, next.dtype, stack.rows + next.rows, next.columns);
  }
  return stack;
}

}  // namespace

Variable Linear(Tape& tape, const Variable& x, const Affine& affine, const Variable* residual) {
  const bool differentiates = HasTrained(affine) || tape.Wants(x.slot);
  Variable y = tape.NewVariable(affine.name, TypeOfSum(x, residual), x.value.rows,
                                OutputsOf(affine), differentiates || IsTrained(tape, residual));
  AffineForward(tape.device(), affine, x.value,
                affine.bias == nullptr ? Tensor{} : affine.bias->In(y.value.dtype),
                ValueOf(residual), y.value);
  if (IsTrained(affine.bias)) tape.AskForSums(y.slot);
  // Only the weight's gradient reads the input.
  Variable kept{IsTrained(affine.weight) ? x.value : Array{}, x.slot};
  tape.Record(y, [&tape, x = std::move(kept), y = y.slot, affine, differentiates,
                  residual = SlotOf(residual)](const Array& dy) {
    if (residual) tape.AddGradient(*residual, dy);
    if (!differentiates) return;
    const Array narrow = ForProducts(tape, y, dy);
    const Array partial_sums = tape.TakePartialSums(y);
    // The norm at the start of a residual branch is about to read the residual's gradient.
    if (residual && narrow.data == dy.data && IsTrained(affine.bias) &&
        affine.bias->gradient.dtype == DType::kF32) {
      tape.DeferSum(dy, {dy, affine.bias->gradient, affine.bias->BeginGradientWrite()});
    } else {
      BiasBackward(tape, affine, partial_sums && narrow.data == dy.data ? partial_sums : narrow);
    }
    WeightBackward(tape, affine, x.value, narrow, WriteIfWanted(tape, x.slot), {0, dy.rows});
  });
  return y;
}

bool CanStack(const StackedWeights& weights) {
  return std::ranges::all_of(weights, [&](const Parameter* weight) {
    return weight == nullptr ||
           (weight->footprint() == weight->elements() && weight->frozen == weights[0]->frozen);
  });
}

Variable StackedLinear(Tape& tape, std::string_view name, const Variable& x,
                       const StackedWeights& weights) {
  Device& device = tape.device();
  const bool is_trained = IsTrained(weights[0]);
  const Tensor stack = Stack(device, weights, &Parameter::weights);
  Variable y = tape.NewVariable(name, x.value.dtype, x.value.rows, stack.rows,
                                is_trained || tape.Wants(x.slot));
  MultiplyBy(device, *weights[0], {.a = x.value, .b = stack, .transpose_b = true, .out = y.value});
  Variable kept{is_trained ? x.value : Array{}, x.slot};
  tape.Record(y, [&tape, x = std::move(kept), weights, stack, is_trained](const Array& dy) {
    if (is_trained) {
      const Tensor gradient = Stack(tape.device(), weights, &Parameter::gradient);
      bool is_written = false;
      for (Parameter* weight : weights)
        is_written |= weight != nullptr && weight->BeginGradientWrite();
      tape.device().Run(
          kernels::Matmul{.a = dy,
                          .b = x.value,
                          .transpose_a = true,
                          .addend = is_written ? gradient : Tensor{},
                          .out = gradient,
                          .monitor = tape.monitors().OnWeightGradient(gradient.dtype)});
    }
    if (!tape.Wants(x.slot)) return;
    const auto [addend, dx, monitor] = tape.WriteGradientByProduct(x.slot);
    MultiplyBy(tape.device(), *weights[0],
               {.a = dy, .b = stack, .addend = addend, .out = dx, .monitor = monitor});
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
    BiasBackward(tape, affine, dy);
    WeightBackward(tape, affine, x.value.Rows(part), dy, dx, part);
  }
  return results;
}

}  // namespace halfstep::ops
