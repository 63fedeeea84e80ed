halfstep_library(halfstep_common_storage
  SOURCES folder.cc hub_cache.cc model_files.cc
  PUBLIC halfstep_common_spec)
