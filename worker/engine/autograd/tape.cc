#include "worker/engine/autograd/tape.h"

#include <algorithm>

namespace halfstep {

void Tape::Begin(const Recipe& recipe, bool training, const RowCounts& rows) {
  Clear();
  recipe_ = recipe;
  recording_ = training_ = training;
  rows_ = rows;
  for (size_t kind = 0; kind < rows.size(); ++kind) {
    if (rows[kind] <= max_rows_[kind]) continue;
    if (max_rows_[kind] > 0) device_.Trim();  // What is idle has become too small.
    max_rows_[kind] = rows[kind];
  }
}

void Tape::Release() {
  Clear();
  max_rows_ = {};
}

void Tape::Clear() {
  for (const Entry& entry : entries_) entry.destroy(entry.closure, closures_);
  entries_.clear();
  gradients_.clear();
  deferred_sum_ = {};
  deferred_input_ = {};
  next_slot_ = {};
}

Array Tape::NewArray(DType dtype, int64_t rows, int64_t columns) {
  const auto kind = static_cast<size_t>(std::ranges::find(rows_, rows) - rows_.begin());
  Array array =
      device_.AllocatePadded(dtype, kind < rows_.size() ? max_rows_[kind] : rows, columns);
  array.rows = rows;
  return array;
}

Slot Tape::Declare(std::string_view name, Gradient gradient) {
  const Slot slot = next_slot_;
  next_slot_ = static_cast<Slot>(static_cast<int32_t>(slot) + 1);
  monitors_.Declare(slot, name, gradient.dtype);
  if (static_cast<size_t>(slot) == gradients_.size()) gradients_.push_back(std::move(gradient));
  return slot;
}

Variable Tape::NewVariable(std::string_view name, DType dtype, int64_t rows, int64_t columns,
                           bool trained) {
  return {NewArray(dtype, rows, columns), Declare(name, {dtype, rows, columns, trained})};
}

void Tape::Measure(Slot slot, const Tensor& value) {
  if (const kernels::TensorMonitor monitor = monitors_.OnValue(slot))
    device_.Run(kernels::Measure{value, monitor});
}

Tape::GradientWrite Tape::WriteGradient(Slot slot) {
  Gradient& gradient = At(slot);
  Array out = NewArray(gradient.dtype, gradient.rows, gradient.columns);
  if (!gradient.wanted) return {.out = out};
  gradient.partial_sums = {};
  return {std::exchange(gradient.sum, out), out, monitors_.OnGradient(slot, gradient.dtype)};
}

Tape::GradientWrite Tape::WriteGradientByProduct(Slot slot) {
  GradientWrite write = WriteGradient(slot);
  // Only a library's product has to be read again for its peak.
  if (device_.traits().rounds_products_early && At(slot).reader_monitors && !write.monitor.counts)
    At(slot).unfed = std::exchange(write.monitor, {});
  return write;
}

Array Tape::WritePartialSums(Slot slot, int64_t rows) {
  Gradient& gradient = At(slot);
  if (!gradient.wants_sums) return {};
  return gradient.partial_sums = device_.AllocatePadded(DType::kF32, rows, gradient.columns);
}

void Tape::DeferSum(const Array& gradient, const kernels::ColumnSum& sum) {
  TakeSumOf({});
  deferred_sum_ = sum;
  deferred_input_ = gradient;
}

kernels::ColumnSum Tape::TakeSumOf(const Tensor& gradient) {
  const Array input = std::exchange(deferred_input_, {});
  const kernels::ColumnSum sum = std::exchange(deferred_sum_, {});
  if (input.data == gradient.data) return sum;
  if (input) device_.Run(sum);
  return {};
}

void Tape::AddGradient(Slot slot, const Array& gradient) {
  if (!Wants(slot)) return;
  if (!At(slot).sum) {
    At(slot).sum = gradient;
    return;
  }
  const auto [addend, out, monitor] = WriteGradient(slot);
  device_.Run(kernels::Axpby{.x = gradient, .y = addend, .out = out, .monitor = monitor});
}

void Tape::BackwardTo(size_t mark) {
  for (; entries_.size() > mark; entries_.pop_back()) {
    const Entry entry = entries_.back();
    if (const Array gradient = std::exchange(At(entry.output).sum, {}))
      entry.run(entry.closure, gradient);
    entry.destroy(entry.closure, closures_);
  }
  TakeSumOf({});
}

}  // namespace halfstep
