#pragma once

#include <optional>

#include "halfstep/worker/v1/messages.pb.h"
#include "worker/collectives/communicator.h"
#include "worker/engine/parameters/parameter_store.h"

namespace halfstep {

// Holds a plain sum of the gradient, in FP32 and after the backward pass, to compare the overlapped
// one with.
class ReduceCheck {
 public:
  ReduceCheck(Device& device, ParameterStore& store)
      : device_(device),
        store_(store),
        plain_(device.Allocate(DType::kF32, 1, store.gradients().columns)) {}

  // Copies the store's gradient, which must be this rank's alone, and sums it over `communicator`.
  void SumPlainly(Communicator& communicator);

  // Waits for the device, and returns a fault if the store's sum differs from the plain one by more
  // than rounding. The store holds `loss_scale` times the gradient, summed in `type` from `terms`
  // terms, each `term_scale` times its part. The plain sum is overwritten.
  StatusOr<std::optional<worker::v1::Fault>> Compare(int64_t terms, DType type, double term_scale,
                                                     double loss_scale);

 private:
  Device& device_;
  ParameterStore& store_;
  Array plain_;
};

}  // namespace halfstep
