halfstep_library(halfstep_coordinator_training
  SOURCES advice.cc evidence.cc fault_policy.cc learning_rate.cc loss_scaler.cc scores.cc
          starting_state.cc step_judge.cc step_planner.cc timetable.cc validation.cc
  PUBLIC halfstep_common_storage)
