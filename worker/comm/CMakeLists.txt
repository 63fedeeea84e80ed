halfstep_library(halfstep_worker_comm
  SOURCES gloo_abort.cc gloo_communicator.cc host_staging.cc rendezvous.cc team.cc
  PUBLIC halfstep_common_job halfstep_kernels
  PRIVATE gloo)
# NCCL's module must get the rendezvous alone, since a second copy of the protos would not load.
set_target_properties(halfstep_worker_comm PROPERTIES UNITY_BUILD OFF)

# Apart from the CUDA module, so that a machine without NCCL can still use its GPUs.
if(HALFSTEP_NCCL)
  add_library(halfstep_nccl SHARED nccl_communicator.cc)
  target_link_libraries(halfstep_nccl PRIVATE halfstep_cuda halfstep_worker_comm nccl)
  halfstep_module(halfstep_nccl)
endif()
