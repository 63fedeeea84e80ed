halfstep_library(halfstep_worker_tools
  SOURCES bench.cc doctor.cc evaluate.cc preview.cc probe.cc self_test.cc trial.cc verify.cc
  PUBLIC halfstep_worker_engine)
