halfstep_library(halfstep_coordinator_server
  SOURCES cluster_metrics.cc gate.cc history_file.cc job_metrics.cc job_service.cc journal.cc
          listener.cc peer_account.cc segment_metrics.cc shell.cc sqlite.cc store.cc
          tensorboard_file.cc uses.cc volume.cc volume_service.cc worker_service.cc
  PUBLIC halfstep_coordinator_core halfstep_common_process halfstep_proto_grpc
  PRIVATE OpenSSL::SSL SQLite::SQLite3)

halfstep_program(halfstep-coordinator
  SOURCES main.cc
  LIBRARIES halfstep_coordinator_server halfstep_proto_health gRPC::grpc++_reflection)
