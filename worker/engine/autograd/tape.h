#pragma once

#include <array>
#include <memory_resource>
#include <utility>
#include <vector>

#include "common/recipe.h"
#include "kernels/device.h"
#include "worker/engine/autograd/tensor_monitor.h"

namespace halfstep {

struct Variable {
  Array value;
  Slot slot{};
};

// Records a forward pass as a list of closures, and runs them in reverse. A closure holds the
// arrays that its derivative needs and no others, so an activation is freed the moment that nothing
// needs it. After the first pass the tape allocates no host memory.
class Tape {
 public:
  struct GradientWrite {
    Array addend;  // The gradient so far, if any.
    Array out;     // Gets addend plus the op's part.
    kernels::Gauge gauge;
  };

  explicit Tape(Device& device) : device_(device) {}
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;
  ~Tape() { Clear(); }

  // The numbers of rows that a pass's arrays come in: of tokens, of source tokens and of targets.
  using RowCounts = std::array<int64_t, 3>;

  // Drops the last pass. Ops record nothing unless `training`.
  void Begin(const Recipe& recipe, bool training, const RowCounts& rows = {});
  // Drops it too, and forgets how many rows passes have had.
  void Release();

  Device& device() const { return device_; }
  Gauges& gauges() { return gauges_; }
  const Recipe& recipe() const { return recipe_; }
  bool training() const { return training_; }

  // Uninitialised. It takes room for the most rows of its kind that a pass has had, so that passes
  // of every length share the same memory.
  Array NewArray(DType dtype, int64_t rows, int64_t columns);
  // Likewise. `name` is that of the module whose output it is, and must outlive the tape. It is
  // `trained` if it depends on a parameter that is not frozen.
  Variable NewVariable(std::string_view name, DType dtype, int64_t rows, int64_t columns,
                       bool trained);
  // A place among the gauges, with no variable.
  Slot NewSlot(std::string_view name, DType dtype) { return Declare(name, {dtype}); }
  bool Wants(Slot slot) const { return training_ && gradients_[static_cast<size_t>(slot)].wanted; }
  // Shows `value`, which is all or part of a variable, to the gauges.
  void Measure(Slot slot, const Tensor& value);

  // Call it once `output` is written. Arranges for backward(gradient of `output`) to be called, if
  // anything gives it one.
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

  // A gradient is never changed in place, so one array may serve several variables.
  // One that is not wanted is dropped.
  GradientWrite WriteGradient(Slot slot);
  void AddGradient(Slot slot, const Array& gradient);
  const Array& GradientOf(Slot slot) { return At(slot).sum; }

  // Runs, newest first, what was recorded since size() was `mark`.
  size_t size() const { return entries_.size(); }
  void BackwardTo(size_t mark);

  // For recomputation. Ops run first with no recording, and later again from the same slot, which
  // gives their variables the same slots and so the gradients that have come since.
  void set_recording(bool recording) { recording_ = recording && training_; }
  Slot next_slot() const { return next_slot_; }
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
  };

  Gradient& At(Slot slot) { return gradients_[static_cast<size_t>(slot)]; }
  Slot Declare(std::string_view name, Gradient gradient);
  void Clear();

  Device& device_;
  Gauges gauges_;
  Recipe recipe_ = kFp32Recipe;
  bool training_ = false;
  bool recording_ = false;
  Slot next_slot_{};
  RowCounts rows_{};
  RowCounts most_rows_{};
  std::pmr::unsynchronized_pool_resource closures_;
  std::vector<Entry> entries_;
  std::vector<Gradient> gradients_;
};

}  // namespace halfstep
