halfstep_library(halfstep_worker_runtime
  SOURCES agent.cc back_ends.cc bench.cc doctor.cc link.cc memory_plan.cc model_source.cc
          pretrained_config.cc probe.cc replica.cc self_test.cc special_tokens.cc supervisor.cc
          trial.cc verify.cc workload.cc
  PUBLIC halfstep_common_process halfstep_worker_generate halfstep_worker_models
         halfstep_worker_protocol
  PRIVATE halfstep_kernels_cpu halfstep_proto_grpc ${CMAKE_DL_LIBS})
set_property(SOURCE back_ends.cc PROPERTY COMPILE_DEFINITIONS
  HALFSTEP_MODULES="../${HALFSTEP_MODULE_FOLDER}")

halfstep_program(halfstep-worker SOURCES main.cc LIBRARIES halfstep_worker_runtime)
