#pragma once

#include <dlfcn.h>

#include <optional>

#include "tests/virtual_gpu/machine/counters.h"

namespace halfstep::virtual_gpu {

// For a program that has loaded the CUDA back end. None on a real GPU.
inline std::optional<Counters> ReadCounters() {
  void* module = dlopen("libhalfstep_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  void* symbol = module == nullptr ? nullptr : dlsym(module, "ReadVirtualGpuCounters");
  if (symbol == nullptr) return std::nullopt;
  Counters counters;
  reinterpret_cast<decltype(&ReadVirtualGpuCounters)>(symbol)(&counters);
  return counters;
}

}  // namespace halfstep::virtual_gpu
