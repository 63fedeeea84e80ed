halfstep_library(halfstep_common_process
  SOURCES address.cc channel.cc command_line.cc credentials.cc log.cc metrics.cc process.cc
          python.cc signals.cc supervisor.cc
  PUBLIC halfstep_common_storage CLI11::CLI11 gRPC::grpc++ prometheus-cpp::pull
  PRIVATE OpenSSL::Crypto ${CIVETWEB_CPP_LIBRARY} ${CIVETWEB_LIBRARY})
set_property(SOURCE command_line.cc PROPERTY COMPILE_DEFINITIONS HALFSTEP_VERSION="${PROJECT_VERSION}")
