halfstep_library(halfstep_coordinator_store
  SOURCES history_file.cc job_logs.cc journal.cc sqlite.cc store.cc tensorboard_file.cc volume.cc
  PUBLIC halfstep_coordinator_cluster halfstep_common_process
  PRIVATE SQLite::SQLite3)
