halfstep_library(halfstep_worker_pipeline
  SOURCES pipeline.cc stage_runner.cc stage_transport.cc staged_batch.cc
  PUBLIC halfstep_worker_data halfstep_worker_parameters)
