#pragma once

#include <optional>
#include <string>

#include "worker/tokenizer/chat_format.h"
#include "worker/tokenizer/tokenizer_settings.h"

namespace halfstep::text {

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

  // Takes a `prefix` and a `suffix` off a text's ids if it has them, so that they can be added
  // once.
  void StripFrame(std::span<const int32_t> prefix, std::span<const int32_t> suffix,
                  std::vector<int32_t>& ids) const;

  Tokenizer tokenizer;
  bool amended = false;        // The files beside tokenizer.json change its ids.
  std::string fingerprint;     // Of all that ids depend on.
  std::optional<int32_t> end;  // Of a document.
  std::vector<int32_t> stops;  // Those that end generation.
  std::optional<int32_t> mask;
  std::optional<int32_t> decoder_start;
  StatusOr<ChatFormat> chat = Invalid("the tokenizer has no chat template");
  // The template named "tool_use", which takes the place of `chat` for a chat that has `tools`.
  std::optional<StatusOr<ChatFormat>> tool_chat;
};

}  // namespace halfstep::text
