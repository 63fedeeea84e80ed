halfstep_library(halfstep_worker_models
  SOURCES albert.cc architectures.cc bart.cc bert.cc config_reader.cc decoder.cc electra.cc gpt2.cc
          gpt_neox.cc llama.cc mistral.cc qwen.cc rope.cc
  PUBLIC halfstep_worker_nn nlohmann_json::nlohmann_json)
