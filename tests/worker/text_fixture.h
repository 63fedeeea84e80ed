#pragma once

#include "tests/support/files.h"
#include "tests/support/status.h"
#include "worker/tokenizer/codec.h"

namespace halfstep::testing {

inline const std::vector<std::string> kFixtureTokenizers = {
    "roberta", "chatml", "llama_3", "llama_2", "metaspace", "metaspace_first", "bert", "others"};

// From tests/fixtures/text, or of bytes if the name is empty.
inline std::shared_ptr<const text::Codec> FixtureCodec(const std::string& name) {
  text::Companions files;
  for (const char* file : {"tokenizer.json", "tokenizer_config.json"}) {
    if (StatusOr<std::string> content = ReadFile(Fixtures() / "text" / name / file, 1 << 20);
        content.ok())
      files[file] = *std::move(content);
  }
  return std::make_shared<const text::Codec>(
      Must(text::Codec::Create(files, {{"decoder_start_token_id", 2}})));
}

}  // namespace halfstep::testing
