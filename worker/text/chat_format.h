#pragma once

#include <nlohmann/json.hpp>

#include <span>

#include "worker/text/template.h"
#include "worker/text/tokenizer.h"

namespace halfstep::text {

// A chat template in the ChatML or the Llama 3 format, whose marks show who says what.
class ChatFormat {
 public:
  // `names` holds what the template may call special tokens, such as bos_token.
  static StatusOr<ChatFormat> Create(const std::string& source, const Tokenizer& tokenizer,
                                     nlohmann::ordered_json names);

  // As apply_chat_template, on a `chat` with `messages` and perhaps `tools`. If it `prompts`, the
  // assistant's turn is begun.
  StatusOr<std::string> Render(const nlohmann::ordered_json& chat, bool prompts) const;
  // The assistant's words, each turn with the token that ends it.
  std::vector<Range> AssistantTurns(const Tokenizer& tokenizer, std::span<const int32_t> ids) const;
  std::span<const int32_t> turn_ends() const { return turn_ends_; }

 private:
  Template template_;
  nlohmann::ordered_json names_;
  int32_t turn_start_ = 0;
  std::string assistant_header_;  // What follows that token.
  std::vector<int32_t> turn_ends_;
};

}  // namespace halfstep::text
