#pragma once

#include <array>
#include <memory_resource>
#include <utility>
#include <vector>

#include "common/recipe.h"
#include "kernels/device.h"
#include "worker/engine/autograd/tensor_monitor.h"

namespace halfstep {

// An activation, and the slot under which a Tape keeps its gradient.
struct Variable {
  Array value;
  Slot slot{};
};

// Records a forward pass as a list of closures, and runs them in reverse. A closure holds the
// arrays that its derivative needs and no others, so an activation is freed the moment that nothing
// needs it. After the first pass the tape allocates no host memory.
class Tape {
 public:
  // The arguments for a kernel that adds one op's part to a variable's gradient.
  struct GradientWrite {
    Array addend;  // The gradient so far, if any.
    Array out;     // Gets addend plus the op's part.
    kernels::TensorMonitor monitor;
  };

  explicit Tape(Device& device) : device_(device) {}
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;
  ~Tape() { Clear(); }

  // The numbers of rows that a pass's arrays come in: of tokens, of source tokens and of targets.
  using RowCounts = std::array<int64_t, 3>;

  // Drops the last pass and starts one under `recipe`. Ops record nothing unless `training`.
  void Begin(const Recipe& recipe, bool training, const RowCounts& rows = {});
  // Drops the last pass, and forgets the largest row counts by which NewArray sizes its memory.
  void Release();

  Device& device() const { return device_; }
  TensorMonitors& monitors() { return monitors_; }
  const Recipe& recipe() const { return recipe_; }
  bool training() const { return training_; }

  // Returns an uninitialised array with padded rows. If `rows` is one of the pass's RowCounts, the
  // memory fits the largest such count so far, so that passes of every length share the same
  // blocks.
  Array NewArray(DType dtype, int64_t rows, int64_t columns);
  // Returns a NewArray with the next slot. `name` is the module whose output it is, and must
  // outlive the tape. Set `trained` if the value depends on a parameter that is not frozen.
  Variable NewVariable(std::string_view name, DType dtype, int64_t rows, int64_t columns,
                       bool trained);
  // Returns the next slot with no variable, for monitoring a tensor that is internal to an op.
  Slot NewSlot(std::string_view name, DType dtype) { return Declare(name, {dtype}); }
  // Returns whether the backward pass needs the gradient of `slot`.
  bool Wants(Slot slot) const { return training_ && gradients_[static_cast<size_t>(slot)].wanted; }
  // Feeds `value`, all or part of a variable, to the monitor of `slot` if activations are watched.
  void Measure(Slot slot, const Tensor& value);

  // Arranges for backward(gradient of `output`) to be called, if anything gives `output` a
  // gradient. Call Record after `output` is written, since it also measures the value.
  template <typename Backward>
  void Record(const Variable& output, Backward backward) {
    Measure(output.slot, output.value);
    if (!recording_ || !Wants(output.slot)) return;
    void* memory = closures_.allocate(sizeof(Backward), alignof(Backward));
    entries_.push_back(
        {output.slot, new (memory) Backward(std::move(backward)),
         [](void* closure, const Array& gradient) { (*static_cast<Backward*>(closure))(gradient); },
         [](void* closure, std::pmr::memory_resource& pool) {
           static_cast<Backward*>(closure)->~Backward();
           pool.deallocate(closure, sizeof(Backward), alignof(Backward));
         }});
  }

  // Makes a new array the gradient of `slot`; the caller must fill it with `addend` plus its own
  // part. If the gradient is not wanted, the tape does not keep the array.
  GradientWrite WriteGradient(Slot slot);
  // Adds `gradient` to that of `slot`, if that is wanted. A gradient is never changed in place, so
  // one array may serve several variables.
  void AddGradient(Slot slot, const Array& gradient);
  // As WriteGradient, for a matrix product. The monitor is empty if TakeMonitor will return it.
  GradientWrite WriteGradientByProduct(Slot slot);
  // Returns the gradient of `slot` so far, or an empty array.
  const Array& GradientOf(Slot slot) { return At(slot).sum; }

  // A gradient's peak and a bias's gradient each take a pass over memory, unless a kernel that has
  // the values at hand does that work too. The methods from here to TakeSumOf hand such work
  // between ops.

  // Says that the op which made `slot` will call TakeMonitor when it reads that slot's gradient.
  void OfferToMonitor(Slot slot) { At(slot).reader_monitors = true; }
  // Returns the monitor of the gradient of `slot` if a product has left it unfed, or an empty one.
  kernels::TensorMonitor TakeMonitor(Slot slot) { return std::exchange(At(slot).unfed, {}); }
  // Says that the op which made `slot` needs the column sums of that slot's gradient.
  void AskForSums(Slot slot) { At(slot).wants_sums = true; }
  // Call after WriteGradient. If sums were asked for, returns `rows` rows in FP32, which the caller
  // must fill so that they add up to the gradient's column sums. Otherwise returns an empty array.
  Array WritePartialSums(Slot slot, int64_t rows);
  // Returns what WritePartialSums gave for the gradient of `slot` as it is now, or an empty array.
  Array TakePartialSums(Slot slot) { return std::exchange(At(slot).partial_sums, {}); }

  // Has `sum`, whose input is `gradient`, done by the end of BackwardTo.
  void DeferSum(const Array& gradient, const kernels::ColumnSum& sum);
  // If the deferred sum is of `gradient`, returns it for the caller to do. Otherwise runs it, and
  // returns one with no tensors.
  kernels::ColumnSum TakeSumOf(const Tensor& gradient);

  // Returns the number of recorded ops, which serves as a mark for BackwardTo.
  size_t size() const { return entries_.size(); }
  // Runs and drops, newest first, the closures recorded since size() was `mark`.
  void BackwardTo(size_t mark);

  // Turns recording off for ops that will be recomputed (gradient checkpointing), or on again.
  void set_recording(bool recording) { recording_ = recording && training_; }
  // Returns the slot that the next variable will get.
  Slot next_slot() const { return next_slot_; }
  // Makes `slot` the next slot. Recomputed ops then get the slots that they had the first time, and
  // so the gradients that have arrived since.
  void Rewind(Slot slot) { next_slot_ = slot; }

 private:
  struct Entry {
    Slot output;
    void* closure;
    void (*run)(void* closure, const Array& gradient);
    void (*destroy)(void* closure, std::pmr::memory_resource& pool);
  };
  struct Gradient {
    DType dtype;
    int64_t rows = 0;
    int64_t columns = 0;
    bool wanted = false;
    Array sum;
    bool reader_monitors = false;
    kernels::TensorMonitor unfed;
    bool wants_sums = false;
    Array partial_sums;
  };

  Gradient& At(Slot slot) { return gradients_[static_cast<size_t>(slot)]; }
  Slot Declare(std::string_view name, Gradient gradient);
  void Clear();

  Device& device_;
  TensorMonitors monitors_;
  Recipe recipe_ = kFp32Recipe;
  bool training_ = false;
  bool recording_ = false;
  Slot next_slot_{};
  RowCounts rows_{};
  RowCounts max_rows_{};
  std::pmr::unsynchronized_pool_resource closures_;
  std::vector<Entry> entries_;
  std::vector<Gradient> gradients_;
  kernels::ColumnSum deferred_sum_;
  Array deferred_input_;  // Keeps the input of that sum alive.
};

}  // namespace halfstep
