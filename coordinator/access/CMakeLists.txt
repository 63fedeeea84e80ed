halfstep_library(halfstep_coordinator_access
  SOURCES authorizer.cc peer_account.cc
  PUBLIC halfstep_common_process)
