halfstep_library(halfstep_common
  SOURCES checked_file.cc checksum.cc executor.cc files.cc host.cc json_text.cc random.cc remote_names.cc
          safetensors.cc sandbox.cc sha256.cc status.cc text.cc text_decoder.cc
          text_reader.cc
  PUBLIC absl::cord absl::status absl::statusor absl::strings absl::time fmt::fmt Threads::Threads
  PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto PkgConfig::utf8proc PkgConfig::xxhash
          ZLIB::ZLIB)

add_subdirectory(spec)
add_subdirectory(storage)
add_subdirectory(process)
add_subdirectory(report)
