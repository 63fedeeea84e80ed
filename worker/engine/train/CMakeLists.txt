halfstep_library(halfstep_worker_train
  SOURCES findings.cc locate_non_finite.cc reduce_check.cc trainer.cc
  PUBLIC halfstep_worker_pipeline)
