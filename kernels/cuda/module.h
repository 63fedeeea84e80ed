// What libhalfstep_cuda.so exports. It uses none of CUDA's types, so the worker can include it.
#pragma once

#include <memory>

#include "kernels/backend.h"

namespace halfstep::cuda {

struct Module {
  // At least 1, or else an error: kNotFound if there is no driver or it shows no GPU, and
  // another code if something is broken.
  StatusOr<int> (*count_devices)();
  StatusOr<std::unique_ptr<Backend>> (*open)(int ordinal);
};

}  // namespace halfstep::cuda

extern "C" const halfstep::cuda::Module kHalfstepCuda;
