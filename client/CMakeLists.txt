halfstep_library(halfstep_client
  SOURCES commands.cc connection.cc control.cc display.cc file_commands.cc follower.cc generate.cc
          history_reader.cc local_cluster.cc plan.cc prober.cc probes.cc remote_volume.cc
          run.cc scale_plot.cc story.cc
  PUBLIC halfstep_common_process
  PRIVATE halfstep_proto_grpc)

halfstep_program(halfstep SOURCES main.cc LIBRARIES halfstep_client)
