halfstep_library(halfstep_worker_train
  SOURCES accumulator.cc autopsy.cc export.cc findings.cc frozen_weights.cc parameter_groups.cc
          parameter_layout.cc parameter_store.cc passes.cc pipeline.cc reduce_check.cc relay.cc
          staged_batch.cc stages.cc trainer.cc weight_source.cc
  PUBLIC halfstep_worker_comm halfstep_worker_data halfstep_worker_io halfstep_worker_nn)
