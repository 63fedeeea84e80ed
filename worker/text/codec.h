#pragma once

#include <map>
#include <optional>
#include <string>

#include "worker/text/chat_format.h"

namespace halfstep::text {

// Small files by name, as they lie in a Hugging Face folder.
using Companions = std::map<std::string, std::string>;

// All that stands between text and one model: its tokenizer, and the tokens that have a part to
// play.
struct Codec {
  // Without a tokenizer.json among `files`, bytes are the tokens. `config` is the model's.
  static StatusOr<Codec> Create(const Companions& files, const nlohmann::json& config);

  // The ids before and after a text on its own.
  std::vector<int32_t> Prefix() const;
  std::vector<int32_t> Suffix() const;
  // Those of a sentence that is translated, or of its translation, which must end in something.
  std::vector<int32_t> SentenceSuffix() const;

  Tokenizer tokenizer;
  std::string fingerprint;     // Of all that ids depend on.
  std::optional<int32_t> end;  // Of a document.
  std::vector<int32_t> stops;  // Those that end generation.
  std::optional<int32_t> mask;
  std::optional<int32_t> decoder_start;
  StatusOr<ChatFormat> chat = Invalid("the tokenizer has no chat template");
};

}  // namespace halfstep::text
