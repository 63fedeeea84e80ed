halfstep_library(halfstep_worker_collectives
  SOURCES gloo_abort.cc gloo_communicator.cc host_staging.cc nccl_settings.cc process_groups.cc
          rendezvous.cc
  PUBLIC halfstep_common_storage halfstep_kernels
  PRIVATE gloo)

# Apart from the CUDA module, so that a machine without NCCL can still use its GPUs.
if(HALFSTEP_NCCL)
  add_library(halfstep_nccl SHARED nccl_communicator.cc nccl_handle.cc rendezvous.cc)
  # Not halfstep_worker_collectives, which may bring the protos: a second copy of those would not load.
  target_link_libraries(halfstep_nccl PRIVATE halfstep_cuda nccl)
  halfstep_module(halfstep_nccl)
endif()
