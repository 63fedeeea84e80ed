halfstep_library(halfstep_worker_engine
  SOURCES back_ends.cc memory_advice.cc memory_plan.cc model_source.cc native_engine.cc
          pretrained_config.cc replica.cc special_tokens.cc workload.cc
  PUBLIC halfstep_worker_agent halfstep_worker_generate halfstep_worker_models
  PRIVATE halfstep_kernels_cpu ${CMAKE_DL_LIBS})
set_property(SOURCE back_ends.cc PROPERTY COMPILE_DEFINITIONS
  HALFSTEP_MODULES="../${HALFSTEP_MODULE_FOLDER}")

add_subdirectory(autograd)
add_subdirectory(nn)
add_subdirectory(models)
add_subdirectory(checkpoint)
add_subdirectory(parameters)
add_subdirectory(pipeline)
add_subdirectory(train)
add_subdirectory(generate)
