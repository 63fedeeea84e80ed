# The stand-ins have the real libraries' file names and symbol versions, so a program gets them
# when this folder is on its LD_LIBRARY_PATH. They are never installed.
set(VIRTUAL_GPU_FOLDER ${CMAKE_CURRENT_BINARY_DIR}/lib CACHE INTERNAL "")
set(major ${CUDAToolkit_VERSION_MAJOR})

function(stand_in name version)
  add_library(virtual_${name} SHARED ${ARGN})
  halfstep_configure(virtual_${name})
  target_include_directories(virtual_${name} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
  target_link_libraries(virtual_${name} PRIVATE fmt::fmt)
  # PTX rounds a product before it adds, unless it says fma.
  target_compile_options(virtual_${name} PRIVATE -ffp-contract=off -fno-semantic-interposition)
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${name}.map)
  file(CONFIGURE OUTPUT ${script} CONTENT "lib${name}.so.${version} { global: *; };\n")
  target_link_options(virtual_${name} PRIVATE LINKER:--version-script=${script})
  set_target_properties(virtual_${name} PROPERTIES
    OUTPUT_NAME ${name} SOVERSION ${version} BUILD_RPATH_USE_ORIGIN ON
    LIBRARY_OUTPUT_DIRECTORY ${VIRTUAL_GPU_FOLDER})
endfunction()

stand_in(cuda 1 libraries/driver.cc)
stand_in(cudart ${major}
  libraries/launch.cc libraries/runtime.cc machine/machine.cc machine/memory.cc machine/shadow.cc
  machine/traffic.cc
  ptx/arithmetic.cc ptx/memory_access.cc ptx/parser.cc ptx/warp.cc ptx/warp_wide.cc)
stand_in(cublasLt ${major} libraries/cublas_lt.cc)
stand_in(nvtx_tool 1 libraries/nvtx_tool.cc)
stand_in(nccl 2 libraries/nccl.cc)
target_link_libraries(virtual_cublasLt PRIVATE virtual_cudart)
target_link_libraries(virtual_nccl PRIVATE virtual_cudart)

# Registers a program's tests to run on a virtual card, with its capability before their names.
function(test_on_virtual_gpu program capability filter)
  add_dependencies(${program} halfstep_nccl virtual_cuda virtual_cublasLt virtual_nccl)
  gtest_discover_tests(${program} DISCOVERY_MODE POST_BUILD DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    TEST_PREFIX "virtual_sm_${capability}." TEST_FILTER ${filter} TEST_LIST ${program}_${capability}
    PROPERTIES LABELS virtual_gpu TIMEOUT 900
               ENVIRONMENT LD_LIBRARY_PATH=${VIRTUAL_GPU_FOLDER}
               ENVIRONMENT_MODIFICATION VIRTUAL_GPU_CAPABILITY=set:${capability})
endfunction()

# Linked straight to the stand-ins, since its bugs must never meet a real card.
add_executable(virtual_gpu_test checks/checks_test.cc checks/planted_bugs.cu)
halfstep_configure(virtual_gpu_test)
target_include_directories(virtual_gpu_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
target_link_libraries(virtual_gpu_test PRIVATE virtual_cudart virtual_cublasLt virtual_nccl fmt::fmt GTest::gtest_main)
target_compile_options(virtual_gpu_test PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--no-compress>)
set_target_properties(virtual_gpu_test PROPERTIES CUDA_ARCHITECTURES 80-virtual CUDA_RUNTIME_LIBRARY None)
test_on_virtual_gpu(virtual_gpu_test 90 "*")

# The shipped programs, end to end.
foreach(name programs limits gpu_check)
  add_test(NAME virtual_gpu.${name}
    COMMAND /usr/bin/python3 -m pytest tests/virtual_gpu/checks/test_${name}.py
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(virtual_gpu.${name} PROPERTIES
    LABELS virtual_gpu TIMEOUT 900 ENVIRONMENT HALFSTEP_BIN=${PROJECT_BINARY_DIR}/bin)
endforeach()
