halfstep_library(halfstep_worker_checkpoint
  SOURCES checkpoint.cc model_folder.cc stored_tensors.cc
  PUBLIC halfstep_kernels halfstep_common_storage)
