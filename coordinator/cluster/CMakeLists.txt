halfstep_library(halfstep_coordinator_cluster
  SOURCES cluster.cc dispatch.cc job_table.cc probe_runner.cc quotas.cc scheduler.cc worker_registry.cc
  PUBLIC halfstep_coordinator_job)
