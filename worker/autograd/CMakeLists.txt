halfstep_library(halfstep_worker_autograd
  SOURCES attention.cc gauges.cc key_value_cache.cc ops.cc tape.cc
  PUBLIC halfstep_kernels)
