halfstep_library(halfstep_common_report
  SOURCES event_text.cc history_reader.cc quiet_faults.cc run_report.cc scale_plot.cc
  PUBLIC halfstep_common_storage
  PRIVATE simdjson::simdjson)
