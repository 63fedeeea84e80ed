halfstep_library(halfstep_worker_io
  SOURCES checkpoint.cc model_folder.cc stored_tensors.cc
  PUBLIC halfstep_kernels halfstep_common_job)
