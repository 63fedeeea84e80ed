halfstep_library(halfstep_worker_data
  SOURCES byte_text.cc cache_folder.cc corpus.cc example_maker.cc file_kinds.cc line_fields.cc
          objectives.cc text_pieces.cc text_windows.cc token_cache.cc token_file.cc tokenize.cc
  PUBLIC halfstep_worker_tokenizer
  PRIVATE halfstep_common_spec)
