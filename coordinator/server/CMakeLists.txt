halfstep_library(halfstep_coordinator_server
  SOURCES call_authorizer.cc certificate.cc cluster_metrics.cc event_loop.cc job_board.cc
          job_commands.cc job_metrics.cc job_service.cc listener.cc segment_metrics.cc uses.cc
          volume_service.cc worker_service.cc
  PUBLIC halfstep_coordinator_archive halfstep_coordinator_store halfstep_coordinator_web
         halfstep_proto_grpc
  PRIVATE OpenSSL::SSL)

halfstep_program(halfstep-coordinator
  SOURCES main.cc options.cc
  LIBRARIES halfstep_coordinator_server halfstep_proto_health gRPC::grpc++_reflection)
# Reflection describes only the .proto files that are linked, and no code refers to one that has
# nothing but a service.
set_property(TARGET halfstep-coordinator PROPERTY LINK_LIBRARY_OVERRIDE_halfstep_proto WHOLE_ARCHIVE)
