find_package(GTest CONFIG REQUIRED)
find_package(benchmark CONFIG REQUIRED)
include(GoogleTest)

# Test files are large, so smaller batches keep a compiler within its memory.
set(CMAKE_UNITY_BUILD_BATCH_SIZE 8)

# One level down, as bin/ is, so that the worker's code finds its modules from here too.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test_bin)

halfstep_library(halfstep_test_support
  SOURCES support/files.cc support/matrix.cc support/specs.cc
  PUBLIC halfstep_common_storage halfstep_kernels GTest::gmock GTest::gtest)
# The tests find these beside their own folder, so that they can be packed and run elsewhere.
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/fixtures ${PROJECT_BINARY_DIR}/fixtures SYMBOLIC)

# halfstep_test(NAME SOURCES ... LIBRARIES ...)
function(halfstep_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} halfstep_test_support GTest::gtest_main)
  halfstep_configure(${name})
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES TIMEOUT 600 LABELS ${name})
endfunction()

halfstep_test(common_test
  SOURCES common/files_test.cc common/history_reader_test.cc common/job_file_test.cc
          common/job_test.cc common/numbers_test.cc common/supervisor_test.cc common/text_test.cc
  LIBRARIES halfstep_common_process halfstep_common_report)

halfstep_library(halfstep_kernel_cases
  SOURCES kernels/attention_checks.cc kernels/cases.cc kernels/checks.cc
          kernels/optimizer_checks.cc kernels/oracle.cc kernels/range_checks.cc kernels/rig.cc
  PUBLIC halfstep_test_support)
halfstep_library(halfstep_amx_model
  SOURCES kernels/amx_model.cc
  PUBLIC halfstep_kernels_cpu PkgConfig::hwy)
target_compile_options(halfstep_amx_model PRIVATE -O3 -ffp-contract=off -fno-trapping-math)
halfstep_test(kernels_test
  SOURCES kernels/architectures_test.cc kernels/cpu_test.cc
  LIBRARIES halfstep_amx_model halfstep_kernel_cases PkgConfig::hwy)

halfstep_library(halfstep_fake_world
  SOURCES coordinator/fake_world.cc
  PUBLIC halfstep_coordinator_cluster halfstep_test_support halfstep_worker_agent)
halfstep_test(coordinator_test
  SOURCES coordinator/cluster_test.cc coordinator/ending_test.cc coordinator/faults_test.cc
          coordinator/recovery_test.cc coordinator/saving_test.cc coordinator/store_test.cc
          coordinator/parts_test.cc coordinator/planner_test.cc coordinator/script_test.cc
          coordinator/quiet_faults_test.cc coordinator/sharing_test.cc
          coordinator/training_test.cc coordinator/curves_test.cc
  LIBRARIES halfstep_coordinator_server halfstep_fake_world)

halfstep_test(sim_test
  SOURCES sim/daemon.cc sim/node.cc sim/referee.cc sim/sim_test.cc sim/simulation.cc
  LIBRARIES halfstep_coordinator_cluster halfstep_worker_agent)

halfstep_test(worker_test
  SOURCES worker/architectures_test.cc worker/checks_test.cc worker/fusion_test.cc worker/gpt2_test.cc
          worker/nccl_settings_test.cc worker/precision_test.cc worker/session_test.cc
          worker/stages_test.cc worker/trainer_test.cc worker/tuning_test.cc
  LIBRARIES halfstep_amx_model halfstep_worker_tools)

halfstep_test(text_test
  SOURCES worker/data_test.cc worker/reading_test.cc worker/text_test.cc
  LIBRARIES halfstep_worker_generate ZLIB::ZLIB)

halfstep_library(halfstep_fuzz_targets
  SOURCES fuzz/targets.cc fuzz/worker_messages.cc
  PUBLIC halfstep_fake_world halfstep_worker_tokenizer)
halfstep_test(fuzz_test
  SOURCES fuzz/fuzz_test.cc
  LIBRARIES halfstep_fuzz_targets)
if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  add_executable(fuzzer fuzz/lib_fuzzer.cc)
  target_link_libraries(fuzzer PRIVATE halfstep_fuzz_targets -fsanitize=fuzzer)
endif()

# On a real GPU, or skipped. virtual_gpu/ registers the same tests again.
halfstep_test(cuda_test
  SOURCES kernels/cuda_cost_test.cc kernels/cuda_test.cc worker/nccl_test.cc
  LIBRARIES halfstep_kernel_cases halfstep_worker_tools)

if(HALFSTEP_NCCL)
  add_subdirectory(virtual_gpu)
  test_on_virtual_gpu(cuda_test 90 "*")
  # Cards from sm_80 on share their PTX, and sm_120 has the least shared memory among them.
  test_on_virtual_gpu(cuda_test 120 "*TrainsAs*:*/Attention")
  test_on_virtual_gpu(cuda_test 75 "*TrainsAs*:*/Attention:*/RangeLimits:*/Axpby:*TensorCores*")
else()
  add_test(NAME virtual_gpu.needs_the_cuda_toolkit_and_nccl COMMAND sh -c "exit 77")
  set_tests_properties(virtual_gpu.needs_the_cuda_toolkit_and_nccl PROPERTIES
    LABELS virtual_gpu SKIP_RETURN_CODE 77)
endif()

add_executable(kernels_bench bench/kernels_bench.cc)
target_link_libraries(kernels_bench PRIVATE halfstep_kernels_cpu benchmark::benchmark)
halfstep_configure(kernels_bench)

add_executable(tokenizer_bench bench/tokenizer_bench.cc)
target_link_libraries(tokenizer_bench PRIVATE halfstep_worker_tokenizer)
halfstep_configure(tokenizer_bench)

add_executable(load_generator bench/load_generator.cc)
target_link_libraries(load_generator PRIVATE halfstep_common_process halfstep_proto_grpc)
halfstep_configure(load_generator)

foreach(bench gpu_bench statistics_bench)
  add_executable(${bench} bench/${bench}.cc)
  target_link_libraries(${bench} PRIVATE halfstep_worker_tools)
  halfstep_configure(${bench})
endforeach()
