halfstep_library(halfstep_worker_autograd
  SOURCES attention.cc key_value_cache.cc ops.cc tape.cc tensor_monitor.cc
  PUBLIC halfstep_kernels)
