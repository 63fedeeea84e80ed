halfstep_library(halfstep_worker_data
  SOURCES byte_text.cc corpus.cc example_maker.cc objectives.cc text_pieces.cc text_windows.cc
          token_cache.cc token_file.cc tokenize.cc
  PUBLIC halfstep_worker_text)
