halfstep_library(halfstep_coordinator_training
  SOURCES advice.cc audit.cc evidence.cc fault_policy.cc layer_norms.cc learning_rate.cc
          loss_scaler.cc scores.cc spikes.cc starting_state.cc step_judge.cc step_planner.cc
          timetable.cc validation.cc
  PUBLIC halfstep_common_storage)
