cmake_minimum_required(VERSION 3.25)
project(halfstep VERSION 0.4.0 LANGUAGES C CXX DESCRIPTION "A mixed-precision training service")

option(HALFSTEP_BUILD_TESTS "Build the tests and benchmarks" ON)
option(HALFSTEP_WARNINGS_AS_ERRORS "Fail the build on a compiler warning" OFF)

include(GNUInstallDirs)
include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)
include(cmake/Targets.cmake)

add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(kernels)
add_subdirectory(coordinator)
add_subdirectory(worker)
add_subdirectory(cli)

# These mostly wait for the network or the disk, and -O1 compiles them a quarter faster.
foreach(target halfstep halfstep-coordinator halfstep-worker halfstep_cli halfstep_common_process
    halfstep_common_report halfstep_coordinator_archive halfstep_coordinator_cluster
    halfstep_coordinator_job halfstep_coordinator_server halfstep_coordinator_store
    halfstep_proto_grpc halfstep_worker_agent halfstep_worker_tools)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
endforeach()

if(HALFSTEP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

install(FILES LICENSE README.md DESTINATION ${CMAKE_INSTALL_DOCDIR})
include(cmake/Package.cmake)
