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

if(HALFSTEP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

install(FILES LICENSE README.md DESTINATION ${CMAKE_INSTALL_DOCDIR})
include(cmake/Package.cmake)
