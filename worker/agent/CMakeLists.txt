halfstep_library(halfstep_worker_agent
  SOURCES agent.cc coordinator_client.cc session.cc
  PUBLIC halfstep_common_process halfstep_worker_collectives
  PRIVATE halfstep_proto_grpc)
