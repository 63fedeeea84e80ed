#include "worker/engine/autograd/attention.h"

#include <algorithm>
#include <array>

namespace halfstep::ops {
namespace {

// The queries, the keys or the values, as the attention kernel reads them.
class Operand {
 public:
  Operand(Tape& tape, const Heads& heads, const AttentionOptions& options, bool turns)
      : slot_(heads.variable.slot),
        first_(heads.first),
        width_(heads.count * options.head_size),
        source_columns_(heads.variable.value.columns),
        layout_{.head_size = options.head_size,
                .stride = heads.stride > 0 ? heads.stride : options.head_size,
                .angles = turns ? Tensor(options.angles) : Tensor{},
                .positions = options.positions} {
    const Array& source = heads.variable.value;
    value_ = is_view() ? Array{View(source), source.memory}
                       : tape.NewArray(source.dtype, source.rows, width_);
    if (needs_kernel()) tape.device().Run(Spreading(source, value_));
  }

  Slot slot() const { return slot_; }
  const Array& value() const { return value_; }
  Array NewSourceGradient(Tape& tape) const {
    return tape.NewArray(value_.dtype, value_.rows, source_columns_);
  }

  // Where the kernel is to write this one's gradient, given that of its variable.
  Array GradientIn(Tape& tape, const Array& source_gradient) const {
    if (is_view()) return {View(source_gradient), source_gradient.memory};
    return tape.NewArray(value_.dtype, value_.rows, width_);
  }

  void CarryBack(Tape& tape, const Array& gradient, const Array& source_gradient) const {
    if (!needs_kernel() || !tape.Wants(slot_)) return;
    kernels::Rotary args = Spreading(source_gradient, gradient);
    args.backward = true;
    args.monitor = tape.monitors().OnGradient(slot_, source_gradient.dtype);
    tape.device().Run(args);
  }

 private:
  // Heads that lie side by side are used, and rotated, where they are.
  bool is_view() const { return layout_.stride == layout_.head_size; }
  bool needs_kernel() const { return layout_.angles || !is_view(); }
  Tensor View(const Tensor& source) const { return source.Columns({first_, first_ + width_}); }
  kernels::Rotary Spreading(const Tensor& source, const Tensor& spread) const {
    kernels::Rotary args = layout_;
    args.packed = source.Columns({first_, source.columns});
    args.spread = spread;
    return args;
  }

  Slot slot_;
  int64_t first_;
  int64_t width_;
  int64_t source_columns_;
  kernels::Rotary layout_;
  Array value_;
};

using Operands = std::array<Operand, 3>;

void AttendBackward(Tape& tape, const Operands& operands, const kernels::Attention& forward,
                    Slot monitored, Slot output, const Array& dy) {
  const bool fused = operands[0].slot() == operands[1].slot();
  std::array<Array, 3> of_variables;
  std::array<Array, 3> gradients;
  for (size_t i = 0; i < operands.size(); ++i) {
    of_variables[i] = fused && i > 0 ? of_variables[0] : operands[i].NewSourceGradient(tape);
    gradients[i] = operands[i].GradientIn(tape, of_variables[i]);
  }
  tape.device().Run(
      kernels::AttentionBackward{.forward = forward,
                                 .out_gradient = dy,
                                 .query_gradient = gradients[0],
                                 .key_gradient = gradients[1],
                                 .value_gradient = gradients[2],
                                 .monitor = tape.monitors().OnGradient(monitored, dy.dtype),
                                 .incoming_monitor = tape.TakeMonitor(output)});
  for (size_t i = 0; i < operands.size(); ++i)
    operands[i].CarryBack(tape, gradients[i], of_variables[i]);
  for (size_t i = 0; i < (fused ? 1 : operands.size()); ++i)
    tape.AddGradient(operands[i].slot(), of_variables[i]);
}

}  // namespace

Variable Attend(Tape& tape, std::string_view name, const Heads& query, const Heads& key,
                const Heads& value, const AttentionOptions& options) {
  const Operands operands = {Operand(tape, query, options, /*turns=*/true),
                             Operand(tape, key, options, /*turns=*/true),
                             Operand(tape, value, options, /*turns=*/false)};
  const Array& queries = operands[0].value();
  // One monitor watches all three gradients.
  const Slot monitored = query.variable.slot == key.variable.slot
                             ? query.variable.slot
                             : tape.NewSlot(name, queries.dtype);
  const bool trained =
      std::ranges::any_of(operands, [&](const Operand& one) { return tape.Wants(one.slot()); });
  Variable y = tape.NewVariable(name, queries.dtype, queries.rows, queries.columns, trained);
  const Array log_sum_exp = tape.device().Allocate(DType::kF32, queries.rows, query.count);
  kernels::Attention forward{.query = queries,
                             .key = operands[1].value(),
                             .value = operands[2].value(),
                             .query_sequences = options.query_sequences,
                             .key_sequences = options.key_sequences,
                             .heads = query.count,
                             .scale = options.scale,
                             .causal = options.causal,
                             .dropout = options.dropout,
                             .out = y.value,
                             .log_sum_exp = log_sum_exp};
  if (options.cache != nullptr) options.cache->Extend(forward);
  tape.device().Run(forward);
  tape.OfferToMonitor(y.slot);
  // `forward` only views the arrays, so the closure holds them too.
  tape.Record(
      y, [&tape, operands, forward, monitored, output = y.slot,
          held = std::array{y.value.memory, log_sum_exp.memory, options.angles.memory}](
             const Array& dy) { AttendBackward(tape, operands, forward, monitored, output, dy); });
  return y;
}

}  // namespace halfstep::ops
