halfstep_library(halfstep_worker_nn
  SOURCES attention.cc layers.cc
  PUBLIC halfstep_worker_autograd)
