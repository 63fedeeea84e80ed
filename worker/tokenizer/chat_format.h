#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "worker/tokenizer/chat_messages.h"
#include "worker/tokenizer/template.h"
#include "worker/tokenizer/tokenizer.h"

namespace halfstep::text {

// Applies a chat template, and finds the assistant's turns in the result. The class knows no
// template's markers: it finds a turn by rendering the chat with and without that turn's words. Any
// thread may call. An argument `chat` has `messages`, and perhaps `tools`, `documents` and
// `chat_template_kwargs`. Errors about a chat are worded to follow a subject such as "line 3".
class ChatFormat {
 public:
  // The tokens of one chat.
  struct Encoded {
    std::vector<int32_t> ids;   // As apply_chat_template gives.
    std::vector<Range> learnt;  // The runs of them that the model is to predict.
  };

  // Parses the Jinja template `source`. `names` holds the variables for special tokens, such as
  // bos_token.
  static StatusOr<ChatFormat> Create(const std::string& source, const Tokenizer& tokenizer,
                                     ChatJson names);

  // Tokenises `chat` with `encoder`. The tokens to predict are the template's {% generation %}
  // blocks if it has any, and otherwise each of the assistant's turns with the token that ends it.
  StatusOr<Encoded> Encode(const ChatJson& chat, Encoder& encoder) const;
  // Returns the text of `chat` with the assistant's next turn begun, as add_generation_prompt does.
  StatusOr<std::string> Prompt(const ChatJson& chat) const;

  // Returns the tokens that end the assistant's turns, or none if the template ends turns with
  // plain text.
  std::span<const int32_t> turn_ends() const { return turn_ends_; }
  // Returns whether the template mentions `key`, a key of a chat.
  bool Reads(const std::string& key) const { return source_.find(key) != std::string::npos; }

 private:
  // A chat as the template takes it, and what that makes of it.
  struct Rendered {
    ChatJson variables;
    Template::Output output;
  };

  Status FindTurnEnds(const Tokenizer& tokenizer);
  StatusOr<ChatJson> VariablesFor(const ChatJson& chat, bool prompts) const;
  StatusOr<Template::Output> Run(const ChatJson& variables) const;
  StatusOr<Rendered> Render(const ChatJson& chat) const;
  // Refuses a chat with a message or a tool call that the template leaves out.
  Status CheckNothingIsDropped(const Rendered& chat) const;
  // The bytes that an assistant's message put in the text; none if it put none.
  StatusOr<std::optional<Range>> FindTurn(const Rendered& chat, size_t message,
                                          Encoder& encoder) const;
  StatusOr<std::vector<Range>> FindLearntBytes(const Rendered& chat, Encoder& encoder) const;

  std::string source_;
  Template template_;
  ChatJson names_;
  std::vector<int32_t> turn_ends_;
  std::set<int32_t> turn_starts_;  // Added tokens that begin a user's turn, and end none.
};

}  // namespace halfstep::text
