# Finds CUDA 12 or later and NCCL, and sets HALFSTEP_CUDA and HALFSTEP_NCCL. Without them the build
# is for CPUs only.

set(HALFSTEP_WITH_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO, ON or OFF")
option(HALFSTEP_ALL_CARDS "Build machine code for every known GPU, not only this machine's" ON)
option(HALFSTEP_REQUIRE_NCCL "Fail if there is CUDA but no NCCL" OFF)
set(HALFSTEP_CUDA OFF)
set(HALFSTEP_NCCL OFF)
if(NOT HALFSTEP_WITH_CUDA)
  return()
endif()

# An nvcc that is too old for C++20, or for the host's compiler, must not stop a CPU build.
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
set(nvcc_fault "there is no nvcc on PATH")
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} -std=c++20 -x cu -c /dev/null -o nvcc-probe.o
                  WORKING_DIRECTORY ${PROJECT_BINARY_DIR}
                  RESULT_VARIABLE nvcc_failed ERROR_VARIABLE nvcc_fault)
endif()
if(NOT CMAKE_CUDA_COMPILER OR nvcc_failed)
  if(NOT HALFSTEP_WITH_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "HALFSTEP_WITH_CUDA needs CUDA 12 or later, but ${nvcc_fault}")
  elseif(nvcc_failed)
    message(WARNING "Building for CPUs only, since ${CMAKE_CUDA_COMPILER} failed: ${nvcc_fault}")
  endif()
  unset(CMAKE_CUDA_COMPILER CACHE)
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES 80)  # For CMake's own test. The kernels name theirs.
enable_language(CUDA)
# CMake 3.25 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
find_package(CUDAToolkit REQUIRED)
set(HALFSTEP_CUDA ON)

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
  add_library(nccl SHARED IMPORTED)
  set_target_properties(nccl PROPERTIES
    IMPORTED_LOCATION ${NCCL_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${NCCL_INCLUDE_DIR})
  set(HALFSTEP_NCCL ON)
elseif(HALFSTEP_REQUIRE_NCCL)
  message(FATAL_ERROR "NCCL was not found; install libnccl-dev, or use a base image that has it")
else()
  message(WARNING "No NCCL: GPU workers will exchange gradients through host memory, which is slow")
endif()
