// What the definitions of the ops share. Nothing else includes it.
#pragma once

#include <optional>

#include "worker/engine/autograd/parameter.h"
#include "worker/engine/autograd/tape.h"

namespace halfstep::ops {

inline Tensor ValueOf(const Variable* variable) {
  return variable == nullptr ? Tensor{} : Tensor(variable->value);
}

inline std::optional<Slot> SlotOf(const Variable* variable) {
  return variable == nullptr ? std::nullopt : std::optional(variable->slot);
}

inline bool IsTrained(const Parameter* parameter) {
  return parameter != nullptr && !parameter->frozen;
}
inline bool IsTrained(const Tape& tape, const Variable* variable) {
  return variable != nullptr && tape.Wants(variable->slot);
}

// Returns the type of `x` plus any `residual`.
inline DType TypeOfSum(const Variable& x, const Variable* residual) {
  return (residual == nullptr ? x : *residual).value.dtype;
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

}  // namespace halfstep::ops
