halfstep_library(halfstep_client
  SOURCES commands.cc connection.cc control.cc display.cc follower.cc history_reader.cc job_file.cc
          local_cluster.cc probes.cc process.cc run.cc scale_plot.cc spec_reader.cc story.cc yaml.cc
  PUBLIC halfstep_common_process
  PRIVATE halfstep_proto_grpc PkgConfig::yaml)

halfstep_program(halfstep SOURCES main.cc LIBRARIES halfstep_client)
