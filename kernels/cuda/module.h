// What libhalfstep_cuda.so exports. Free of CUDA's types, so the worker can include this header.
#pragma once

#include <memory>

#include "kernels/backend.h"

namespace halfstep::cuda {

// The entry points of the CUDA back end, which the worker loads at run time.
struct Module {
  // Returns the number of GPUs, at least 1, or else an error: kNotFound if there is no driver or it
  // shows no GPU, and another code if something is broken.
  StatusOr<int> (*count_devices)();
  // Opens the GPU that CUDA numbers `ordinal`.
  StatusOr<std::unique_ptr<Backend>> (*open)(int ordinal);
};

}  // namespace halfstep::cuda

// The symbol that the worker looks up after loading libhalfstep_cuda.so.
extern "C" const halfstep::cuda::Module kHalfstepCuda;
