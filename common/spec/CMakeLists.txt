halfstep_library(halfstep_common_spec
  SOURCES amendment.cc changes.cc combinations.cc engines.cc fault_text.cc inputs.cc job_file.cc
          json.cc policies.cc remotes.cc script.cc spec.cc spec_reader.cc yaml.cc
  PUBLIC halfstep_common halfstep_proto nlohmann_json::nlohmann_json
  PRIVATE PkgConfig::yaml)
