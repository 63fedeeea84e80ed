halfstep_library(halfstep_worker_tokenizer
  SOURCES added_tokens.cc bpe.cc chat_format.cc chat_messages.cc codec.cc normalizer.cc pattern.cc
          splitter.cc template.cc template_expressions.cc template_lexer.cc template_values.cc
          token_places.cc tokenizer.cc tokenizer_file.cc tokenizer_settings.cc word_piece.cc
  PUBLIC halfstep_common absl::flat_hash_map nlohmann_json::nlohmann_json
  PRIVATE PkgConfig::pcre2 PkgConfig::utf8proc)
