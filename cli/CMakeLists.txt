halfstep_library(halfstep_cli
  SOURCES commands.cc connection.cc control.cc display.cc file_commands.cc follower.cc generate.cc
          history_reader.cc local_cluster.cc plan.cc prober.cc probes.cc remote_volume.cc run.cc
          run_report.cc scale_plot.cc
  PUBLIC halfstep_common_process
  PRIVATE halfstep_proto_grpc)

halfstep_program(halfstep SOURCES main.cc LIBRARIES halfstep_cli)
