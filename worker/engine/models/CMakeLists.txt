halfstep_library(halfstep_worker_models
  SOURCES albert.cc architectures.cc bart.cc bert.cc config_reader.cc electra.cc gpt2.cc gpt_neox.cc
          llama.cc qwen2.cc rope.cc
  PUBLIC halfstep_worker_nn nlohmann_json::nlohmann_json)
