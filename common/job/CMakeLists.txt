halfstep_library(halfstep_common_job
  SOURCES amendment.cc changes.cc combinations.cc fault_text.cc folder.cc json.cc policies.cc spec.cc
  PUBLIC halfstep_common halfstep_proto nlohmann_json::nlohmann_json)
