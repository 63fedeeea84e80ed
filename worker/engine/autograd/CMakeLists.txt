halfstep_library(halfstep_worker_autograd
  SOURCES attention.cc key_value_cache.cc linear.cc ops.cc packed_weights.cc tape.cc
          tensor_monitor.cc
  PUBLIC halfstep_kernels)
