halfstep_library(halfstep_worker_parameters
  SOURCES export.cc frozen_weights.cc gradient_reducer.cc own_gradient.cc parameter_groups.cc parameter_layout.cc
          parameter_store.cc peft_adapter.cc stages.cc weight_source.cc
  PUBLIC halfstep_worker_checkpoint halfstep_worker_collectives halfstep_worker_nn)
