#pragma once

#include <optional>
#include <string>

#include "worker/tokenizer/chat_format.h"
#include "worker/tokenizer/tokenizer_settings.h"

namespace halfstep::text {

// One model's tokenizer, special tokens and chat templates.
struct Codec {
  // Reads the tokenizer in `files` for the model whose config.json is `config`. Without a
  // tokenizer.json among `files`, bytes are the tokens.
  static StatusOr<Codec> Create(const Companions& files, const nlohmann::json& config);

  // Returns the special tokens that go before a single text.
  std::vector<int32_t> Prefix() const;
  // Returns the special tokens that go after a single text.
  std::vector<int32_t> Suffix() const;
  // Returns the special tokens that go after a source or target sentence, which needs an end token.
  std::vector<int32_t> SentenceSuffix() const;

  // Takes `prefix` and `suffix` off `ids` if `ids` has them, so that they can be added once.
  void StripFrame(std::span<const int32_t> prefix, std::span<const int32_t> suffix,
                  std::vector<int32_t>& ids) const;

  Tokenizer tokenizer;
  bool amended = false;        // The files beside tokenizer.json change its ids.
  std::string fingerprint;     // Of all that ids depend on.
  std::optional<int32_t> end;  // Of a document.
  std::vector<int32_t> stops;  // Those that end generation.
  std::optional<int32_t> mask;
  std::optional<int32_t> decoder_start;
  StatusOr<ChatFormat> chat = Invalid(
      "the tokenizer has no chat template; set data.chat_template to `plain`, or to one of your "
      "own");
  // The template named "tool_use", which takes the place of `chat` for a chat that has `tools`.
  std::optional<StatusOr<ChatFormat>> tool_chat;
};

}  // namespace halfstep::text
