halfstep_library(halfstep_coordinator_cluster
  SOURCES cluster.cc cluster_workers.cc probe_runner.cc scheduler.cc
  PUBLIC halfstep_coordinator_job)
