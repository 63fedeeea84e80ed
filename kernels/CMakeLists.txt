halfstep_library(halfstep_kernels
  SOURCES device.cc kernel_clock.cc memory_pool.cc shapes.cc
  PUBLIC halfstep_common)

add_subdirectory(cpu)
if(HALFSTEP_CUDA)
  add_subdirectory(cuda)
endif()
