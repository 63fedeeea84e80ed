halfstep_library(halfstep_coordinator_training
  SOURCES advice.cc evidence.cc fault_policy.cc learning_rate.cc loss_scaler.cc training.cc
          training_verdicts.cc
  PUBLIC halfstep_common_storage)
