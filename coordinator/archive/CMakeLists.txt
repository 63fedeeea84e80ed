halfstep_library(halfstep_coordinator_archive
  SOURCES archive.cc archiver.cc rclone.cc remote_inputs.cc
  PUBLIC halfstep_common_process)
